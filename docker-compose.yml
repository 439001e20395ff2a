# docker compose up; WEIR_MODEL picks the model. See docs/deployment.md.
name: weir

services:
  triton: &triton
    build: .
    image: triton-weir
    command: [tritonserver, --model-repository=/models, --disable-auto-complete-config, --exit-timeout-secs=3]
    # Weir ends a Triton that is stuck, which it could not do to process 1.
    init: true
    environment:
      # Any setting can be added here as WEIR_<NAME>. An empty one keeps its default.
      WEIR_MODEL: ${WEIR_MODEL:-}
      WEIR_SERVED_MODEL_NAME: ${WEIR_SERVED_MODEL_NAME:-}
      WEIR_MAX_MODEL_LEN: ${WEIR_MAX_MODEL_LEN:-}
      WEIR_QUANTIZE: ${WEIR_QUANTIZE:-}
      # Not auto, which would go on with the CPU if the container lost its GPU.
      WEIR_DEVICE: ${WEIR_DEVICE:-cuda}
      HF_TOKEN: ${HF_TOKEN:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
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

  shim: &shim
    image: triton-weir
    # The triton service builds it.
    pull_policy: never
    command: [weir, shim, --triton, "triton:8001", --host, 0.0.0.0, --port, "9000"]
    environment:
      # With commas between several. If it is empty, the shim asks for no key.
      WEIR_API_KEY: ${WEIR_API_KEY:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    # Compose stops the shim before Triton, and the shim gives its streams 25 s (WEIR_DRAIN_S).
    stop_grace_period: 35s
    ports:
      - 127.0.0.1:9000:9000
    depends_on:
      triton:
        condition: service_healthy
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9000/health')"]
      interval: 10s
      timeout: 10s
    restart: unless-stopped

  # docker compose up --build vllm-shim starts these three in place of the two above. See docs/vllm.md.
  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:v0.32.0
    command: ["${WEIR_MODEL:-HuggingFaceTB/SmolLM3-3B}", "--tensor-parallel-size=${VLLM_GPUS:-1}"]
    environment:
      HF_HOME: /cache/huggingface
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/cache
    # Its workers, one for each GPU, talk through shared memory.
    shm_size: 16gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      timeout: 5s
      start_period: 2h
    restart: unless-stopped

  vllm-triton:
    <<: *triton
    profiles: [vllm]
    build: { context: ., args: { EXTRA: core } }
    image: triton-weir-core
    environment:
      WEIR_ENGINE_URL: http://vllm:8000
      WEIR_MODEL: ${WEIR_MODEL:-}
      WEIR_SERVED_MODEL_NAME: ${WEIR_SERVED_MODEL_NAME:-}
      WEIR_MAX_MODEL_LEN: ${WEIR_MAX_MODEL_LEN:-}
      HF_TOKEN: ${HF_TOKEN:-}
      OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    # It needs no GPU.
    deploy: {}
    # The shim and Prometheus know it by this name.
    networks: { default: { aliases: [triton] } }
    depends_on:
      vllm:
        condition: service_healthy

  vllm-shim:
    <<: *shim
    profiles: [vllm]
    image: triton-weir-core
    depends_on:
      vllm-triton:
        condition: service_healthy

  # docker compose --profile monitoring up; the dashboard is at http://127.0.0.1:3000.
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and nobody may log in with the default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/weir.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/weir.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/weir.yml:ro
      - ./deploy/grafana/weir.json:/etc/grafana/dashboards/weir.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  metrics:
