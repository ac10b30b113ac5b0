{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "draftgate.serviceAccount" . | quote }}
  labels:
    {{- include "draftgate.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- list . dict | include "draftgate.merged" | trim | nindent 4 }}
  {{- end }}
{{- end }}
