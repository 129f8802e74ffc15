{{/* Takes (list $ PART), and gives a name for that part which is valid for a StatefulSet and a Service. */}}
{{- define "daqmill.name" -}}
{{- $wanted := printf "%s-%s" (first .).Release.Name (last .) -}}
{{- if and (regexMatch "^[a-z][a-z0-9-]*[a-z0-9]$" $wanted) (le (len $wanted) 52) -}}
{{- $wanted -}}
{{- else -}}
{{- $plain := regexReplaceAll "[^a-z0-9]+" (lower $wanted) "-" -}}
{{- $plain = regexReplaceAll "^([0-9])" $plain "r${1}" | trunc 45 | trimSuffix "-" -}}
{{- printf "%s-%s" $plain (sha256sum $wanted | trunc 6) -}}
{{- end -}}
{{- end -}}

{{- define "daqmill.release" -}}
app.kubernetes.io/name: daqmill
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes (list $ PART), and gives the labels of that part's pods. */}}
{{- define "daqmill.selector" -}}
{{ include "daqmill.release" (first .) }}
app.kubernetes.io/component: {{ regexReplaceAll "([_-])$" (last .) "${1}0" | quote }}
{{- end -}}

{{/* Takes (list $ PART) or (list $ PART LABELS), and gives the metadata of that part's objects. */}}
{{- define "daqmill.metadata" -}}
{{- $ := first . -}}
name: {{ include "daqmill.name" (slice . 0 2) }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "daqmill.selector" (slice . 0 2) | nindent 2 }}
  app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  {{- range $key, $value := slice . 2 | first }}
  {{ $key }}: {{ $value | toString | quote }}
  {{- end }}
{{- end -}}

{{- define "daqmill.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* Takes (list $ VARIABLE KEY), and gives an environment variable from the release's Secret. */}}
{{- define "daqmill.secretVariable" -}}
{{- $ := first . -}}
name: {{ index . 1 }}
valueFrom:
  secretKeyRef:
    name: {{ $.Values.existingSecret | default (include "daqmill.name" (list $ "secrets")) }}
    key: {{ last . }}
{{- end -}}

{{/* Gives the settings that every pod has. */}}
{{- define "daqmill.pod" -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end -}}

{{/* Gives the settings of a hook's pod. */}}
{{- define "daqmill.hookPod" -}}
{{ include "daqmill.pod" . }}
{{ pick .Values.services "nodeSelector" "tolerations" | toYaml }}
{{ include "daqmill.podSecurity" (list . .Values.services.securityContext 10001) }}
restartPolicy: Never
{{- end -}}

{{/* Takes (list $ CONTEXT ID), and gives a pod's security context. OpenShift gives each namespace
its own user ids and refuses all others, so there the chart's default ID is left out. */}}
{{- define "daqmill.podSecurity" -}}
{{- $context := index . 1 | default dict | deepCopy -}}
{{- if (first .).Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
  {{- range $key := list "runAsUser" "runAsGroup" "fsGroup" -}}
    {{- if eq (get $context $key | int) (last $) -}}{{- $_ := unset $context $key -}}{{- end -}}
  {{- end -}}
{{- end -}}
securityContext: {{ toJson $context }}
{{- end -}}

{{/* Takes (list $ VALUES), and gives the settings that every container has. */}}
{{- define "daqmill.container" -}}
{{- $values := last . -}}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  {{- if $values.privileged }}
  privileged: true
  {{- else }}
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  {{- end }}
{{- end -}}
