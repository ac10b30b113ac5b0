apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "draftgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "draftgate.labels" . | nindent 6 }}
