{{- /* The folder that the gateway records in, if it records and no claim of the user's holds it. */ -}}
{{- define "draftgate.recordFolder" -}}
{{- $folder := (include "draftgate.settings" . | fromJson).record | default "off" | toString | trim -}}
{{- if not (has (lower $folder) (list "off" "false" "no" "none")) -}}
{{- $folder = regexReplaceAll "^~" $folder "/cache" -}}
{{- $folder = isAbs $folder | ternary $folder (print "/etc/draftgate/" $folder) | clean -}}
{{- $inCache := and .Values.cacheClaim (regexMatch "^/cache(/|$)" $folder) -}}
{{- $inModels := and .Values.modelsClaim (regexMatch "^/models(/|$)" $folder) -}}
{{- if not (or $inCache $inModels) }}{{ $folder }}{{ end -}}
{{- end -}}
{{- end -}}

{{- /* The name of the claim at /data, if there is one. */ -}}
{{- define "draftgate.dataClaim" -}}
{{- $namesData := include "draftgate.settings" . | contains "\"/data/" -}}
{{- if .Values.dataClaim -}}
{{- .Values.dataClaim -}}
{{- else if or $namesData (include "draftgate.recordFolder" .) -}}
{{- include "draftgate.name" . }}-data
{{- end -}}
{{- end -}}
