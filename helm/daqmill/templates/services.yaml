{{- $experiment := include "daqmill.experiment" . | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "daqmill.metadata" (list $ "experiment") | nindent 2 }}
{{ include "daqmill.fileData" $experiment }}
{{- range $service := $experiment.services }}
{{- $values := .values }}
---
apiVersion: apps/v1
kind: {{ empty .pool | ternary "StatefulSet" "Deployment" }}
metadata:
  {{- include "daqmill.metadata" (list $ .part) | nindent 2 }}
  {{- if and .pool $.Values.scaling.enabled }}
  {{- $policy := dict "least" $values.replicas "most" $values.replicas }}
  {{- with $values.autoscale }}
  {{- $policy = dict "least" (.min | default 1) "most" .max }}
  {{- if gt (int $policy.least) (int .max) }}{{ fail (printf "workers.%s.autoscale: min is above max" $service.pool) }}{{ end }}
  {{- end }}
  {{- $_ := set $policy "up_after" $.Values.scaling.upAfterSeconds }}
  {{- $_ := set $policy "down_after" $.Values.scaling.downAfterSeconds }}
  # The controller reads this annotation. If the chart set spec.replicas instead, an upgrade would
  # conflict with any scaling that the controller had done.
  annotations:
    daqmill/scaling: {{ toJson $policy | quote }}
  {{- else if .source }}
  annotations:
    daqmill/template: {{ include "daqmill.template" (list $ $experiment .) | sha256sum | quote }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "daqmill.selector" (list $ .part) | nindent 6 }}
  {{- if not .pool }}
  replicas: 1
  serviceName: {{ include "daqmill.name" (list $ "pods") }}
  # With this policy, an upgrade also replaces a pod that never became ready.
  podManagementPolicy: Parallel
  {{- if not $values.storage.existingClaim }}
  {{- /* The template keeps the size that it was made with, and enlarge.yaml changes the claim. */}}
  {{- $size := $values.storage.size }}
  {{- range dig "spec" "volumeClaimTemplates" list (lookup "apps/v1" "StatefulSet" $.Release.Namespace (include "daqmill.name" (list $ .part))) }}
  {{- $size = .spec.resources.requests.storage }}
  {{- end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [{{ $values.storage.accessMode | default "ReadWriteOnce" }}]
        resources: {requests: {storage: {{ $size }}}}
        {{- if hasKey $values.storage "className" }}
        storageClassName: {{ $values.storage.className | quote }}
        {{- end }}
  {{- end }}
  {{- else if not $.Values.scaling.enabled }}
  {{- if $values.autoscale }}{{ fail (printf "workers.%s.autoscale: that needs scaling.enabled" .pool) }}{{ end }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  {{- with $values.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  template:
    {{- include "daqmill.template" (list $ $experiment .) | nindent 4 }}
{{- if and $.Values.disruptionBudgets.enabled (or .pool .source) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "daqmill.metadata" (list $ .part) | nindent 2 }}
spec:
  # What a front end sends while its SEB is away is lost.
  maxUnavailable: {{ empty .pool | ternary 0 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "daqmill.selector" (list $ .part) | nindent 6 }}
{{- end }}
{{- end }}
