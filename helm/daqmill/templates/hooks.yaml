{{- $hooks := dict "test" "test" }}
{{- /* An upgrade that changes the experiment, or restarts an SEB, must wait for the end of the run. */}}
{{- $experiment := include "daqmill.experiment" . | fromJson }}
{{- /* After an install that was refused there is no controller to ask, and no token. */}}
{{- $controller := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "daqmill.name" (list $ "controller")) }}
{{- range $experiment.services }}
{{- if and .source (or $controller $.Release.IsInstall) }}
{{- $now := lookup "apps/v1" "StatefulSet" $.Release.Namespace (include "daqmill.name" (list $ .part)) }}
{{- if ne (dig "metadata" "annotations" "daqmill/template" "" $now) (include "daqmill.template" (list $ $experiment .) | sha256sum) }}
{{- $_ := set $hooks "idle" "pre-upgrade" }}
{{- end }}
{{- end }}
{{- end }}
{{- range $check, $hook := $hooks }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "daqmill.metadata" (list $ (eq $hook "test" | ternary "test" "upgrade-only-between-runs")) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  {{- include "daqmill.hookPod" $ | nindent 2 }}
  automountServiceAccountToken: false
  containers:
    - name: check
      image: {{ include "daqmill.image" $ | quote }}
      {{- include "daqmill.container" (list $ dict) | nindent 6 }}
      command: [python, -c, {{ $.Files.Get "files/check.py" | quote }}, {{ $check }}]
      env:
        - {name: DAQMILL_URL, value: "http://{{ include "daqmill.name" (list $ "controller") }}:8080"}
        - {{ include "daqmill.secretVariable" (list $ "DAQMILL_TOKEN" "token") | indent 10 | trim }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 512Mi}
{{- end }}
