# docker compose up; WEIR_MODEL picks the model. See docs/deployment.md.
name: weir

services:
  triton:
    build: .
    image: triton-weir
    command: [tritonserver, --model-repository=/models, --disable-auto-complete-config]
    environment:
      # Any setting can be added here as WEIR_<NAME>. An empty one keeps its default.
      WEIR_MODEL: ${WEIR_MODEL:-}
      WEIR_SERVED_MODEL_NAME: ${WEIR_SERVED_MODEL_NAME:-}
      WEIR_MAX_MODEL_LEN: ${WEIR_MAX_MODEL_LEN:-}
      WEIR_QUANTIZE: ${WEIR_QUANTIZE:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
      - 127.0.0.1:8002:8002
    volumes:
      - cache:/cache
    shm_size: 1gb
    ulimits:
      memlock: -1
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/models/chat/ready')"]
      interval: 10s
      timeout: 5s
      # The first start downloads the model.
      start_period: 30m
    restart: unless-stopped

  shim:
    image: triton-weir
    # The triton service builds it.
    pull_policy: never
    command: [weir, shim, --triton, "triton:8001", --host, 0.0.0.0, --port, "9000"]
    ports:
      - 127.0.0.1:9000:9000
    depends_on:
      triton:
        condition: service_healthy
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health')"]
      interval: 10s
      timeout: 5s
    restart: unless-stopped

volumes:
  cache:
