# docs/operating/kubernetes.md has examples of all of these.

image:
  repository: daqmill
  tag: ""  # the chart's appVersion by default
  pullPolicy: IfNotPresent
  pullSecrets: []

# The run configuration, as in --set-file config=experiment.toml; a simulated one by default.
config: ""
# What lies beside it, as in --set-file files.analysis.py=analysis.py.
files: {}
# KEY=VALUE, as for daqmill's --set.
settings: []
# The volume in which the SEBs find sources' files, such as {persistentVolumeClaim: {claimName: raw}}.
input: {}
log: text  # or json

# These apply to every service. The tables below take the same keys, and override them.
services:
  # No CPU limit: a throttled service misses its heartbeats, and its slices are done again.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  annotations: {}
  env: []
  volumes: []
  volumeMounts: []
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  terminationGracePeriodSeconds: 60

# `storage` also takes `className` and `accessMode`, or `existingClaim` in place of size and class.
controller:
  storage: {size: 1Gi}
tap:
  storage: {size: 50Gi}
seb:
  storage: {size: 2Gi}
# By the name of a source, over `seb`. Also `expose: {type, nodePort, annotations, from}`,
# with `port` and `protocol` where a module listens instead of the source.
sources: {}
# By atp, unfolder, mapper, folder or the name of a pool.
# Also `replicas`, or `autoscale: {min, max}`.
workers: {}

scaling:
  # The controller sets the numbers of workers. If false, Helm does, and no pod has API access.
  enabled: true
  upAfterSeconds: 10
  downAfterSeconds: 120

# A Secret with the keys `token`, `secret` and, for the bundled broker, `password`.
# By default one is generated.
existingSecret: ""

broker:
  # A Secret with the amqp(s):// URL of your own broker. By default one is bundled.
  existingSecret: ""
  existingSecretKey: url
  image: rabbitmq:4.2
  memoryWatermark: 600MB
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the page and the metrics, besides the pods of this namespace.
  httpFrom: []

disruptionBudgets:
  enabled: true

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

podMonitor:
  enabled: false
  labels: {}
  interval: 5s

prometheusRule:
  enabled: false
  labels: {}

dashboards:
  enabled: true
  labels:
    grafana_dashboard: "1"
