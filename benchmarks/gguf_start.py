"""What a GGUF file's header and vocabulary add to a start, in CPU seconds: gguf_start.py FILE"""

import json
import sys
import time
from pathlib import Path

from gguf import GGUFReader

from octavo.models.quantized.gguf.header import read_header
from octavo.models.quantized.gguf.vocabulary import text_files


def timed(step, work):
    start = time.process_time()
    result = work()
    print(f"{step:28}{time.process_time() - start:6.2f}")
    return result


path = Path(sys.argv[1])
header = timed("reading the header", lambda: read_header(path))
timed("converting the vocabulary", lambda: json.dumps(text_files(header), ensure_ascii=False))
timed("gguf.GGUFReader", lambda: GGUFReader(path))
