{{- if .Values.scaling.enabled }}
{{- $names := list }}
{{- range (include "daqmill.experiment" . | fromJson).services }}
{{- if .pool }}{{ $names = append $names (include "daqmill.name" (list $ .part)) }}{{ end }}
{{- end }}
{{- $controller := include "daqmill.name" (list $ "controller") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "daqmill.metadata" (list $ "controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "daqmill.metadata" (list $ "controller") | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [get], resourceNames: {{ toJson $names }}}
  - {apiGroups: [apps], resources: [deployments/scale], verbs: [patch], resourceNames: {{ toJson $names }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "daqmill.metadata" (list $ "controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $controller }}}
subjects:
  - {kind: ServiceAccount, name: {{ $controller }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
