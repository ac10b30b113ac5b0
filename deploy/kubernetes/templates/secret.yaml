{{- $makesApiKey := include "draftgate.makesApiKey" . }}
{{- if or $makesApiKey (not .Values.metricsKeySecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "draftgate.ownSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "draftgate.ownSecret" . }}
  labels:
    {{- include "draftgate.labels" . | nindent 4 }}
data:
  {{- if $makesApiKey }}
  {{- /* A file that was emptied to revoke its keys stays empty. */}}
  keys: {{ hasKey $kept "keys" | ternary (get $kept "keys") (print "sk-" (randAlphaNum 40) | b64enc) | quote }}
  {{- end }}
  {{- if not .Values.metricsKeySecret }}
  key: {{ get $kept "key" | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
