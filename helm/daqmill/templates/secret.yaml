{{- if not .Values.existingSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "daqmill.name" (list $ "secrets")) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "daqmill.metadata" (list $ "secrets") | nindent 2 }}
data:
  {{- range list "password" "secret" "token" }}
  {{ . }}: {{ dig "data" . (randAlphaNum 32 | b64enc) $earlier }}
  {{- end }}
{{- end }}
