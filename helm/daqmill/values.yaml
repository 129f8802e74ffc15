# docs/operating/kubernetes.md explains these values, with examples.

image:
  repository: daqmill
  tag: ""  # If this is empty, the chart's appVersion is used.
  pullPolicy: IfNotPresent
  pullSecrets: []

# The text of the run configuration. Give it with --set-file config=experiment.toml.
# If it is empty, the chart installs a simulated experiment.
config: ""
# The files that lie beside the configuration. Give each as in --set-file files.analysis.py=analysis.py.
files: {}
# A list of KEY=VALUE texts that override the configuration, as daqmill's --set does.
settings: []
# The volume that holds the sources' files, such as {persistentVolumeClaim: {claimName: raw}}.
input: {}
log: text  # or json

# These values apply to every service. `controller`, `tap`, `seb`, `sources`, `device`, `devices`
# and `workers` take the same keys, and override them.
services:
  # There is no CPU limit, because a throttled service misses its heartbeats, and its work is then
  # done again by another.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  annotations: {}
  env: []
  envFrom: []  # such as [{secretRef: {name: alarms}}]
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

# Each `storage` also takes `className` and `accessMode`, or `existingClaim` in place of size and class.
controller:
  storage: {size: 1Gi}
# The tap is the service that writes the runs.
tap:
  storage: {size: 50Gi}
# An SEB (sub-event buffer) is the service that reads one source. These values apply to all SEBs.
seb:
  storage: {size: 2Gi}
# The values of single SEBs, by the name of the source. They override those of `seb`.
# A source that listens also needs `expose: {type, nodePort, annotations, from}`. Add `port` and
# `protocol` to that if a module listens in place of the source.
# SEBs and devices also take `hostNetwork`, `ports: {http, data}`, `hostDevices: [/dev/NAME]` and `privileged`.
sources: {}
# Each module without ports, such as the driver of a power supply, has a pod. These values apply to
# all of them. Its volume only records whether the device has been started.
device:
  storage: {size: 1Gi}
# The values of single such modules, by name. They override those of `device`.
devices: {}
# The values of each pool of workers, under atp, unfolder, mapper, folder or the name of your own
# pool. Each also takes either `replicas` or `autoscale: {min, max}`.
workers: {}

scaling:
  # If this is true, the controller sets the numbers of workers. If it is false, Helm sets them, and
  # no pod has access to the Kubernetes API.
  enabled: true
  upAfterSeconds: 10
  downAfterSeconds: 120

# The name of a Secret with the keys `token`, `secret` and, for the bundled broker, `password`.
# If this is empty, the chart generates one.
existingSecret: ""

broker:
  # The name of a Secret with the amqp:// or amqps:// URL of your own broker. If this is empty, the
  # chart installs a broker.
  existingSecret: ""
  existingSecretKey: url
  image: rabbitmq:4.2
  memoryWatermark: 600MB
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  securityContext:
    runAsNonRoot: true
    runAsUser: 999
    runAsGroup: 999
    seccompProfile: {type: RuntimeDefault}

networkPolicy:
  enabled: true
  # The peers that may reach the page and the metrics, besides the pods of this namespace.
  httpFrom: []
  # The address ranges of the nodes that run a service with `hostNetwork`.
  nodes: []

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
