# The local stack in Docker, with Prometheus and Grafana.
# See "Docker Compose" in docs/operating/kubernetes.md.
name: daqmill

x-service: &service
  image: daqmill:local
  pull_policy: never
  init: true
  read_only: true
  restart: unless-stopped
  stop_grace_period: 1m
  cap_drop: [ALL]
  tmpfs: [/tmp]
  volumes:
    - ${EXPERIMENT:-./helm/daqmill/files}:/experiment:ro
    - data:/data
  environment:
    DAQMILL_BROKER: amqp://daqmill:${DAQMILL_TOKEN-}@rabbitmq/
    DAQMILL_SECRET: ${DAQMILL_TOKEN-}
    DAQMILL_TOKEN: ${DAQMILL_TOKEN-}
    DAQMILL_HTTP: 0.0.0.0:8750
    DAQMILL_WAIT: "true"
  depends_on: [rabbitmq]

services:
  controller:
    <<: *service
    build: .
    command: [serve, controller, &config "${CONFIG:-simulated.toml}", &output --set=output=/data]
    ports: ["127.0.0.1:8750:8750"]
  seb: {<<: *service, command: [serve, seb, *config, *output]}
  device: {<<: *service, command: [serve, device, *config, *output], profiles: [devices]}
  atp: {<<: *service, command: [serve, atp, *config, *output]}
  unfolder: {<<: *service, command: [serve, unfolder, *config, *output]}
  mapper: {<<: *service, command: [serve, mapper, *config, *output]}
  folder: {<<: *service, command: [serve, folder, *config, *output]}
  tap: {<<: *service, command: [serve, tap, *config, *output]}

  rabbitmq:
    image: rabbitmq:4.2
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: daqmill
      RABBITMQ_DEFAULT_PASS: ${DAQMILL_TOKEN:?put a random one in .env}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
    volumes:
      - ./helm/daqmill/rules:/rules:ro
      - metrics:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD: ${DAQMILL_TOKEN-}
    configs:
      - {source: datasources, target: /etc/grafana/provisioning/datasources/daqmill.yaml}
      - {source: dashboards, target: /etc/grafana/provisioning/dashboards/daqmill.yaml}
    volumes:
      - ./helm/daqmill/dashboards:/dashboards:ro

configs:
  prometheus:
    content: |
      global: {scrape_interval: 5s, evaluation_interval: 5s}
      rule_files: [/rules/alerts.yml]
      scrape_configs:
        - job_name: daqmill
          dns_sd_configs:
            - names: [controller, seb, device, atp, unfolder, mapper, folder, tap]
              type: A
              port: 8750
              refresh_interval: 5s
        - job_name: rabbitmq
          static_configs:
            - targets: [rabbitmq:15692]
  datasources:
    content: |
      apiVersion: 1
      datasources:
        - name: Prometheus
          type: prometheus
          access: proxy
          url: http://prometheus:9090
          isDefault: true
          jsonData: {timeInterval: 5s}
  dashboards:
    content: |
      apiVersion: 1
      providers:
        - {name: daqmill, type: file, options: {path: /dashboards}}

volumes:
  data:
  metrics:
