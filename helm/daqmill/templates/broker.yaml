{{- if not .Values.broker.existingSecret }}
{{- $broker := .Values.broker }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "daqmill.metadata" (list $ "broker") | nindent 2 }}
data:
  enabled_plugins: "[rabbitmq_prometheus]."
  rabbitmq.conf: |
    vm_memory_high_watermark.absolute = {{ $broker.memoryWatermark }}
    distribution.listener.interface = 127.0.0.1
---
apiVersion: v1
kind: Service
metadata:
  {{- include "daqmill.metadata" (list $ "broker") | nindent 2 }}
spec:
  selector:
    {{- include "daqmill.selector" (list $ "broker") | nindent 4 }}
  ports:
    - {name: amqp, port: 5672}
---
# The broker has no volume, because daqmill stores nothing in it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "daqmill.metadata" (list $ "broker") | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "daqmill.name" (list $ "pods") }}
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "daqmill.selector" (list $ "broker") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "daqmill.selector" (list $ "broker") | nindent 8 }}
      annotations:
        daqmill/watermark: {{ $broker.memoryWatermark }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "15692"
    spec:
      {{- include "daqmill.pod" $ | nindent 6 }}
      {{- pick $broker "nodeSelector" "tolerations" | toYaml | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 5
      {{- /* After --reuse-values, a release of 0.1.0 lacks these defaults, and would run as root. */}}
      {{- $defaults := dict "runAsNonRoot" true "runAsUser" 999 "runAsGroup" 999 "seccompProfile" (dict "type" "RuntimeDefault") }}
      {{- include "daqmill.podSecurity" (list $ (mergeOverwrite $defaults ($broker.securityContext | default dict)) 999) | nindent 6 }}
      containers:
        - name: rabbitmq
          image: {{ $broker.image | quote }}
          {{- include "daqmill.container" (list $ dict) | nindent 10 }}
          env:
            - {name: RABBITMQ_DEFAULT_USER, value: daqmill}
            - {{ include "daqmill.secretVariable" (list $ "RABBITMQ_DEFAULT_PASS" "password") | indent 14 | trim }}
            - {name: RABBITMQ_NODENAME, value: rabbit@localhost}
            - {name: ERL_EPMD_ADDRESS, value: 127.0.0.1}
            # Erlang otherwise sizes a table by the limit on open files, which may be a billion.
            - {name: ERL_MAX_PORTS, value: "65536"}
            - name: RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS
              value: +sbwt none +sbwtdcpu none +sbwtdio none
          ports:
            - {name: amqp, containerPort: 5672}
            - {name: http, containerPort: 15692}
          readinessProbe:
            tcpSocket: {port: amqp}
            periodSeconds: 2
          resources: {{ toJson $broker.resources }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/rabbitmq}
            - {name: tmp, mountPath: /tmp}
            {{- range list "rabbitmq.conf" "enabled_plugins" }}
            - {name: config, mountPath: /etc/rabbitmq/{{ . }}, subPath: {{ . }}}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ include "daqmill.name" (list $ "broker") }}}}
{{- end }}
