{{- define "draftgate.name" -}}
{{- contains "draftgate" .Release.Name | ternary .Release.Name (print .Release.Name "-draftgate") | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "draftgate.labels" -}}
app.kubernetes.io/name: draftgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "draftgate.metadata" -}}
name: {{ include "draftgate.name" . }}
labels:
  {{- include "draftgate.labels" . | nindent 2 }}
{{- end -}}

{{- define "draftgate.tag" -}}
{{- $gpu := hasPrefix "nvidia.com/" .Values.gpus.resource | ternary "cuda" "rocm" -}}
{{- .Chart.AppVersion }}-{{ empty .Values.gpus.count | ternary "cpu" $gpu -}}
{{- end -}}
