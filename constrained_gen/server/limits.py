"""What one request may ask for. docs/server.md lists these."""

# Defaults of `create_app` and of the command.
BODY_BYTES = 16_000_000
CHOICES = 16  # `n`
REQUESTS = 256  # running or waiting
COMPILE_SECONDS = 5.0  # of CPU time; the slowest schema in MaskBench takes nearly that

MESSAGES = 10_000  # and as many calls in them
STOP_STRINGS = 16
STOP_LENGTH = 1000
TOP_LOGPROBS = 20
PIXELS = 50_000_000  # of all images in a request
IMAGES = 32
SENDING_PAUSE = 10  # seconds in which a client sends nothing more of its body
READING_PAUSE = 30  # seconds in which it reads nothing more of its reply
