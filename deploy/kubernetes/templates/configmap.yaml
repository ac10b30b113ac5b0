apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
data:
  deployment.yaml: {{ kindIs "string" .Values.deployment | ternary .Values.deployment (toYaml .Values.deployment) | quote }}
