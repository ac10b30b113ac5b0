{{- /* The Secret with the keys that the chart makes. */ -}}
{{- define "draftgate.ownSecret" -}}
{{- include "draftgate.name" . }}-generated
{{- end -}}

{{- /* Not empty if the values give no API key in any way, and do not ask to go without. */ -}}
{{- define "draftgate.makesApiKey" -}}
{{- $settings := include "draftgate.settings" . | fromJson -}}
{{- $open := or .Values.noAuth (has (lower (toString $settings.no_auth)) (list "true" "yes" "on" "1")) -}}
{{- $given := or .Values.apiKeySecret $settings.api_key $settings.api_key_file .Values.environment.VLLM_API_KEY -}}
{{- if not (or $open $given) }}true{{ end -}}
{{- end -}}

{{- /* The name of the Secret that has the key file, if there is one. */ -}}
{{- define "draftgate.apiKeySecret" -}}
{{- if include "draftgate.makesApiKey" . }}{{ include "draftgate.ownSecret" . }}{{ else }}{{ .Values.apiKeySecret }}{{ end -}}
{{- end -}}

{{- define "draftgate.metricsKeySecret" -}}
{{- .Values.metricsKeySecret | default (include "draftgate.ownSecret" .) -}}
{{- end -}}
