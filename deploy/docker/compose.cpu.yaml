# For a machine with no GPU:  docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  telegpud:
    environment:
      TELEGPU_BACKEND: cpu
    deploy: !reset null
