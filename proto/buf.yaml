# For `buf lint` and `buf breaking`. The build itself does not use buf.
version: v2
modules:
  # The Open Inference Protocol is a standard, with names of its own.
  - path: .
    excludes: [inference]
lint:
  use: [STANDARD, COMMENTS]
breaking:
  use: [FILE]
  # What follows the same-host offer is internal, so the messages that once described it are gone.
  ignore_only:
    MESSAGE_NO_DELETE: [telegpu/v1/same_host.proto]
