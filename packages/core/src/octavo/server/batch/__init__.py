"""Jobs that the dialects answer: `octavo run -i`, and the Files and Batches APIs."""
