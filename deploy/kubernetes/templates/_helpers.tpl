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

{{- /* As JSON, the options of the deployment file and the variables, by the gateway's names. */ -}}
{{- define "draftgate.settings" -}}
{{- $file := .Values.deployment -}}
{{- if kindIs "string" $file }}{{ $file = fromYaml $file }}{{ end -}}
{{- $sections := list $file -}}
{{- range $name, $value := $file -}}
{{- if and (has (lower $name) (list "engine" "server")) (kindIs "map" $value) }}{{ $sections = append $sections $value }}{{ end -}}
{{- end -}}
{{- $settings := dict -}}
{{- range $section := $sections -}}
{{- range $name, $value := $section }}{{ $_ := set $settings (lower $name | replace "-" "_") $value }}{{ end -}}
{{- end -}}
{{- range $name, $value := .Values.environment -}}
{{- if and (hasPrefix "DRAFTGATE_" $name) (toString $value) }}{{ $_ := set $settings (trimPrefix "DRAFTGATE_" $name | lower) $value }}{{ end -}}
{{- end -}}
{{- toJson $settings -}}
{{- end -}}
