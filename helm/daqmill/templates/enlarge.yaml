{{- /* A StatefulSet's claim template cannot change, so a new size goes to the claim itself. */}}
{{- $sizes := dict }}
{{- range (include "daqmill.experiment" . | fromJson).services }}
{{- if and (not .pool) (not .values.storage.existingClaim) }}
{{- $name := printf "data-%s-0" (include "daqmill.name" (list $ .part)) }}
{{- $claim := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $name }}
{{- if and $claim (ne $claim.spec.resources.requests.storage .values.storage.size) }}
{{- $_ := set $sizes $name .values.storage.size }}
{{- end }}
{{- end }}
{{- end }}
{{- if $sizes }}
{{- $name := include "daqmill.name" (list $ "enlarge-volumes") }}
{{- $rule := dict "apiGroups" (list "") "resources" (list "persistentvolumeclaims") "verbs" (list "get" "patch") "resourceNames" (keys $sizes | sortAlpha) }}
{{- $binding := dict "roleRef" (dict "apiGroup" "rbac.authorization.k8s.io" "kind" "Role" "name" $name) "subjects" (list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace)) }}
{{- range $kind, $body := dict "ServiceAccount" (dict "automountServiceAccountToken" true) "Role" (dict "rules" (list $rule)) "RoleBinding" $binding }}
---
apiVersion: {{ eq $kind "ServiceAccount" | ternary "v1" "rbac.authorization.k8s.io/v1" }}
kind: {{ $kind }}
metadata:
  {{- include "daqmill.metadata" (list $ "enlarge-volumes") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{ toYaml $body }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "daqmill.metadata" (list $ "enlarge-volumes") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  {{- include "daqmill.hookPod" $ | nindent 2 }}
  serviceAccountName: {{ $name }}
  containers:
    - name: enlarge
      image: {{ include "daqmill.image" $ | quote }}
      {{- include "daqmill.container" (list $ dict) | nindent 6 }}
      command: [python, -c, {{ $.Files.Get "files/enlarge.py" | quote }}]
      args:
        - {{ .Release.Namespace | quote }}
        {{- range $claim, $size := $sizes }}
        - {{ $claim }}={{ $size }}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 512Mi}
{{- end }}
