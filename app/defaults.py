"""The defaults that `serve --help` shows. They are not in `config`, which is slow to import."""

HOST = "127.0.0.1"
PORT = 8000
METRICS_WINDOW = 60

MAX_BODY_BYTES = 32 << 20
# All bodies together may take this much, or eight of the largest if that is more.
MAX_TOTAL_BODY_BYTES = 256 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 250_000
MAX_JSON_NUMBERS = 2_500_000
MAX_N = 256
MAX_PROMPTS = 1024
# For each token of context. Prose has about four.
PROMPT_CHARS_PER_TOKEN = 16
MIN_PROMPT_CHARS = 1_000_000
MAX_QUEUE = 4096

RECORD_MAX_BYTES = 1 << 30

CLIENT_TIMEOUT = 120
STALL_TIMEOUT = 300
# vLLM's default of 0 aborts every running request.
SHUTDOWN_TIMEOUT = 60
LEARN_SHARE = 0.1
LEARN_MIN_GAIN = 0.01
# `status` gives no verdict on fewer decode steps.
MIN_DECODE_STEPS = 200
