# Corral on the CPU, with Prometheus and Grafana. In this folder: docker compose up
# docs/operations.md explains the variables, which may go in a .env file here.
# Keep secrets there: the containers do not run as root, so mounted files must be readable by all.
name: corral

x-hardened: &hardened
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

services:
  corral:
    <<: *hardened
    image: corral:cpu
    # No registry has it. Compose builds it when it is missing.
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile
    init: true
    ports:
      - "${BIND_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"
    environment:
      CORRAL_CONFIG: /etc/corral/corral.toml
      CORRAL_API_KEY:
      CORRAL_ADMIN_KEY:
      CORRAL_METRICS_KEY: ${SCRAPE_KEY:-}
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
    volumes:
      - data:/data
      # The folder, since a mounted file goes stale when an editor replaces it.
      - ./:/etc/corral:ro
      # For GGUF files of your own:
      # - ~/models:/models:ro
    # Longer than server.drain_timeout and the 30 s in which models save their caches.
    # Raise it when you raise that.
    stop_grace_period: 75s

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.13.5
    # It has no accounts and checks no Host header, so a web page could read a published port.
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      # By default it lets every origin read it. This matches none.
      - --web.cors.origin=none
    environment:
      # Never read. Compose recreates a container for a changed variable, but not a changed config.
      SCRAPE_KEY: &scrape-key ${SCRAPE_KEY:-${CORRAL_ADMIN_KEY:-${CORRAL_API_KEY:-none}}}
    configs:
      - source: scrape-key
        target: /run/corral-key
    volumes:
      - prometheus:/prometheus
      - ./prometheus:/etc/prometheus:ro

  grafana:
    <<: *hardened
    image: grafana/grafana:13.4.1
    depends_on: [prometheus]
    ports:
      - "127.0.0.1:${GRAFANA_PORT:-3000}:3000"
    environment:
      # Read-only and with no accounts, so there is no password to leave at its default.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      # Otherwise a web page could read it through a domain name that points at loopback.
      GF_SERVER_ENFORCE_DOMAIN: "true"
      GF_SERVER_ROOT_URL: http://localhost:${GRAFANA_PORT:-3000}/
      # It needs nothing from the internet. The Prometheus plugin is in the image.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/corral.json
    volumes:
      # One by one, since Grafana logs an error for each of its other folders that is hidden.
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro

configs:
  scrape-key:
    # A server with no keys ignores whatever is sent.
    content: *scrape-key

volumes:
  data:
  prometheus:
