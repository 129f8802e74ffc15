apiVersion: v1
kind: Service
metadata:
  {{- include "daqmill.metadata" (list $ "pods") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "daqmill.release" $ | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "daqmill.metadata" (list $ "controller") | nindent 2 }}
spec:
  selector:
    {{- include "daqmill.selector" (list $ "controller") | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}

{{- range (include "daqmill.experiment" . | fromJson).services }}
{{- if .port }}
{{- $expose := .values.expose }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "daqmill.metadata" (list $ .part) | nindent 2 }}
  annotations: {{ $expose.annotations | default dict | toJson }}
spec:
  type: {{ $expose.type }}
  {{- if ne $expose.type "ClusterIP" }}
  # This avoids a second hop, and keeps the sender's address, which `from` needs.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "daqmill.selector" (list $ .part) | nindent 4 }}
  ports:
    - {{ merge (dict "name" "front-end") .port (pick $expose "nodePort") | toJson }}
{{- if $.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "daqmill.metadata" (list $ .part) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "daqmill.selector" (list $ .part) | nindent 6 }}
  ingress:
    - ports: [{{ toJson .port }}]
      {{- with $expose.from }}
      from:
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- if and (or .Values.ingress.enabled .Values.podMonitor.enabled) (not .Values.networkPolicy.httpFrom) }}
{{- fail "networkPolicy.httpFrom: name the namespace of the ingress controller or of Prometheus, which is otherwise shut out" }}
{{- end }}
{{- range (include "daqmill.experiment" . | fromJson).services }}
{{- if and .values.hostNetwork (not $.Values.networkPolicy.nodes) }}
{{- fail (printf "networkPolicy.nodes: give the addresses of the nodes, such as 10.0.0.0/24, since %s on its node's network is otherwise shut out" .part) }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "daqmill.metadata" (list $ "pods") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "daqmill.release" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: data}]
      from:
        - podSelector:
            matchLabels:
              {{- include "daqmill.release" $ | nindent 14 }}
    # Other partitions may share the broker.
    - ports: [{port: amqp}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/name: daqmill}}
    {{- with .Values.networkPolicy.nodes }}
    - ports: [{port: data}, {port: amqp}]
      from:
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- end }}
    - ports: [{port: http}]
      from: {{ prepend .Values.networkPolicy.httpFrom (dict "podSelector" dict) | toJson }}
{{- end }}

{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "daqmill.metadata" (list $ "controller") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ required "ingress.host: is missing" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "daqmill.name" (list $ "controller") }}, port: {name: http}}
{{- end }}
{{- end }}
