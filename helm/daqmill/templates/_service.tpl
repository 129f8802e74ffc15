{{/* Takes (list $ EXPERIMENT SERVICE), and gives the pod template of that service. */}}
{{- define "daqmill.template" -}}
{{- $ := first . -}}
{{- $experiment := index . 1 -}}
{{- $service := last . -}}
{{- $values := $service.values -}}
{{- $ports := $values.ports -}}
{{- $controls := eq $service.role "controller" -}}
{{- $scales := and $controls $.Values.scaling.enabled -}}
{{- $reads := and (or $service.source $experiment.replays) $.Values.input -}}
metadata:
  labels:
    {{- include "daqmill.selector" (list $ $service.part) | nindent 4 }}
    daqmill/role: {{ splitList ":" $service.role | first }}
  annotations:
    daqmill/checksum: {{ $experiment.checksum | quote }}
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ $ports.http | quote }}
    {{- range $key, $value := $values.annotations }}
    {{ $key }}: {{ $value | toString | quote }}
    {{- end }}
spec:
  {{- include "daqmill.pod" $ | nindent 2 }}
  # If daqmill were process 1, it would ignore SIGTERM while it starts.
  shareProcessNamespace: true
  automountServiceAccountToken: {{ $scales }}
  {{- if $scales }}
  serviceAccountName: {{ include "daqmill.name" (list $ "controller") }}
  {{- end }}
  {{- pick $values "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "terminationGracePeriodSeconds" | toYaml | nindent 2 }}
  {{- include "daqmill.podSecurity" (list $ $values.securityContext 10001) | nindent 2 }}
  {{- if $values.hostNetwork }}
  hostNetwork: true
  dnsPolicy: ClusterFirstWithHostNet
  {{- end }}
  containers:
    - name: daqmill
      image: {{ $values.image | quote }}
      {{- include "daqmill.container" (list $ $values) | nindent 6 }}
      args:
        - serve
        - {{ $service.role | quote }}
        - /experiment/daqmill.toml
        - --wait
        {{- range $experiment.settings }}
        - {{ print "--set=" . | replace "$" "$$" | toJson }}
        {{- end }}
      env:
        {{- if $.Values.broker.existingSecret }}
        - name: DAQMILL_BROKER
          valueFrom:
            secretKeyRef:
              name: {{ $.Values.broker.existingSecret }}
              key: {{ $.Values.broker.existingSecretKey }}
        {{- else }}
        - {{ include "daqmill.secretVariable" (list $ "BROKER_PASSWORD" "password") | indent 10 | trim }}
        - name: DAQMILL_BROKER
          value: amqp://daqmill:$(BROKER_PASSWORD)@{{ include "daqmill.name" (list $ "broker") }}:5672/
        {{- end }}
        - {{ include "daqmill.secretVariable" (list $ "DAQMILL_SECRET" "secret") | indent 10 | trim }}
        - {name: DAQMILL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        - {name: DAQMILL_PORT, value: {{ $ports.data | quote }}}
        - {name: DAQMILL_HTTP, value: "0.0.0.0:{{ $ports.http }}"}
        - {name: DAQMILL_LOG, value: {{ $.Values.log }}}
        {{- if $controls }}
        - {{ include "daqmill.secretVariable" (list $ "DAQMILL_TOKEN" "token") | indent 10 | trim }}
        - {name: DAQMILL_URL, value: "http://127.0.0.1:{{ $ports.http }}"}
        {{- end }}
        {{- if $scales }}
        {{- $deployments := dict }}
        {{- range $experiment.services }}
        {{- if .pool }}{{ $_ := set $deployments .pool (include "daqmill.name" (list $ .part)) }}{{ end }}
        {{- end }}
        - name: DAQMILL_KUBERNETES
          value: {{ dict "namespace" $.Release.Namespace "deployments" $deployments | toJson | quote }}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      {{- with $values.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      ports:
        - {name: http, containerPort: {{ $ports.http }}}
        - {name: data, containerPort: {{ $ports.data }}}
        {{- with $service.port }}
        - {name: front-end, containerPort: {{ .port }}, protocol: {{ .protocol }}}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 600
      # This probe waits long, because user code may keep the interpreter busy until its timeout.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: {{ empty $service.pool | ternary 6 60 }}
      # The page, and a front end's port, must stay in reach while the broker is away.
      readinessProbe:
        httpGet: {path: /{{ or $controls $service.port | empty | ternary "readyz" "healthz" }}, port: http}
        periodSeconds: 3
        timeoutSeconds: 5
      resources: {{ toJson $values.resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- include "daqmill.fileMounts" $experiment | nindent 8 }}
        {{- if not $service.pool }}
        - {name: data, mountPath: /data}
        {{- end }}
        {{- if $reads }}
        - {name: input, mountPath: /input, readOnly: true}
        {{- end }}
        {{- range $index, $path := $values.hostDevices }}
        - {name: device-{{ $index }}, mountPath: {{ quote $path }}}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: experiment, configMap: {name: {{ include "daqmill.name" (list $ "experiment") }}}}
    {{- with ($values.storage).existingClaim }}
    - {name: data, persistentVolumeClaim: {claimName: {{ quote . }}}}
    {{- end }}
    {{- if $reads }}
    - {{ merge (dict "name" "input") $.Values.input | toJson }}
    {{- end }}
    {{- range $index, $path := $values.hostDevices }}
    - {name: device-{{ $index }}, hostPath: {path: {{ quote $path }}, type: CharDevice}}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}

{{/* Gives the files of an experiment as the content of a ConfigMap. */}}
{{- define "daqmill.fileData" -}}
data:
  {{- range $path, $text := .files }}
  {{- if not (hasKey $.binary $path) }}
  {{ include "daqmill.fileKey" $path | quote }}: {{ $text | toString | quote }}
  {{- end }}
  {{- end }}
{{- with .binary }}
binaryData:
  {{- range $path, $encoded := . }}
  {{ include "daqmill.fileKey" $path | quote }}: {{ quote $encoded }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Mounts the files one by one, so that they hide nothing of an image's own /experiment. */}}
{{- define "daqmill.fileMounts" -}}
{{- range $path, $_ := .files }}
- name: experiment
  mountPath: {{ print "/experiment/" $path | clean | quote }}
  subPath: {{ include "daqmill.fileKey" $path | quote }}
  readOnly: true
{{- end }}
{{- end -}}

{{/* Turns a path into a valid key of a ConfigMap. */}}
{{- define "daqmill.fileKey" -}}
{{- regexMatch "^[\\w-][\\w.-]*$" . | ternary . (sha256sum . | trunc 16) -}}
{{- end -}}
