{{- $enabled := .Values.serviceMonitor.enabled }}
{{- if eq (toString $enabled) "auto" }}
{{- $enabled = .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor" }}
{{- end }}
{{- if $enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "draftgate.labels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: {{ include "draftgate.metricsKeySecret" . | quote }}, key: key}
      relabelings:
        - {action: replace, targetLabel: job, replacement: draftgate}
{{- end }}
{{- with .Values.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "draftgate.metadata" $ | nindent 2 }}
    {{- with $.Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- . | nindent 2 }}
{{- end }}
