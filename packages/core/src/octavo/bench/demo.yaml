version: 1
parts:
  - {name: short, input_len: 128, output_len: 128, requests: 5}
  - {name: long, input_len: 200, output_len: 200, requests: 3}
  - {name: stress, input_len: 256, output_len: 256, requests: 10, concurrency: 10}
