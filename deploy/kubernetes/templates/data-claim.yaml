{{- if and (include "draftgate.dataClaim" .) (not .Values.dataClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "draftgate.dataClaim" . }}
  labels:
    {{- include "draftgate.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ quote .Values.dataVolume.accessMode }}]
  {{- with .Values.dataVolume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.dataVolume.size }}}
{{- end }}
