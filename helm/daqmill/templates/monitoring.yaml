{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "daqmill.metadata" (list $ "metrics" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "daqmill.release" $ | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, interval: {{ .Values.podMonitor.interval }}, honorLabels: true}
{{- end }}

{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "daqmill.metadata" (list $ "alerts" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "rules/alerts.yml" | nindent 2 }}
{{- end }}

{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "daqmill.metadata" (list $ "dashboards" .Values.dashboards.labels) | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  daqmill-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
