{{- /* A wrong experiment is refused with daqmill's own message, before any service gets it. */}}
{{- $experiment := include "daqmill.experiment" . | fromJson }}
{{- $values := .Values.services }}
{{- $name := include "daqmill.name" (list $ "preflight") }}
{{- /* An SEB or a device with a volume, card, network or image of its own sees what this pod cannot. */}}
{{- $check := "whole" }}
{{- range $experiment.services }}
{{- if and (or .source .device) (or .values.hostDevices .values.hostNetwork (ne (toJson .values.volumes) (toJson $values.volumes)) (ne .values.image ($values.image | default (include "daqmill.image" $)))) }}
{{- $check = "wiring" }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "daqmill.metadata" (list $ "preflight") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{ include "daqmill.fileData" $experiment }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- include "daqmill.metadata" (list $ "preflight") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- include "daqmill.hookPod" $ | nindent 2 }}
  automountServiceAccountToken: false
  # The input volume may be one that only the SEBs' node can attach.
  affinity:
    podAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "daqmill.release" $ | nindent 16 }}
                daqmill/role: seb
  containers:
    - name: check
      image: {{ $values.image | default (include "daqmill.image" $) | quote }}
      {{- include "daqmill.container" (list $ $values) | nindent 6 }}
      command: [with-kernels, python, -c, {{ $.Files.Get "files/preflight.py" | quote }}]
      args:
        - {{ $check }}
        - /experiment/daqmill.toml
        {{- range $experiment.settings }}
        - {{ replace "$" "$$" . | toJson }}
        {{- end }}
      # The check reads the variables of the controller's alarms, and of the tap's hooks.
      {{- range $key := list "env" "envFrom" }}
      {{- $all := list }}
      {{- range list $values $.Values.controller $.Values.tap }}{{ $all = concat $all (get . $key | default list) }}{{ end }}
      {{ $key }}: {{ uniq $all | toJson }}
      {{- end }}
      resources: {{ toJson $values.resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: data, mountPath: /data}
        {{- include "daqmill.fileMounts" $experiment | nindent 8 }}
        {{- if .Values.input }}
        - {name: input, mountPath: /input, readOnly: true}
        {{- end }}
        {{- range $values.volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: data, emptyDir: {}}
    - {name: experiment, configMap: {name: {{ $name }}}}
    {{- with .Values.input }}
    - {{ merge (dict "name" "input") . | toJson }}
    {{- end }}
    {{- range $values.volumes }}
    - {{ toJson . }}
    {{- end }}
