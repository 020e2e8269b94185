# Needs a token in secrets/tokens: see docs/deployment.md.
name: lossd

services:
  lossd: &server
    image: lossd:cpu
    build: &build
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    # Loopback only: without TLS the token is sent in clear text.
    ports: ["127.0.0.1:50051:50051"]
    environment: &environment
      LOSSD_TOKEN_FILE: /run/secrets/tokens
      LOSSD_SHARED_MEMORY_SOCKET: /run/lossd/cpu.sock
    secrets: [tokens]
    volumes:
      - kernels:/var/cache/lossd
      - sockets:/run/lossd
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Exceeds the server's --drain-timeout of 300 s.
    stop_grace_period: 310s

  lossd-gpu:
    <<: *server
    profiles: [gpu]
    image: lossd:cuda
    build:
      <<: *build
      target: cuda
    ports: ["127.0.0.1:50052:50051"]
    environment:
      <<: *environment
      LOSSD_SHARED_MEMORY_SOCKET: /run/lossd/gpu.sock
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

secrets:
  tokens:
    file: secrets/tokens

volumes:
  kernels:
  # A client container that mounts this volume at /run/lossd uses shared memory.
  sockets:
