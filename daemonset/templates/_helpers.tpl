{{/* The config as JSON, with the defaults that the manifests depend on. */}}
{{- define "flexdriver.config" -}}
{{- $config := fromToml .Values.config -}}
{{- if $config.Error -}}
  {{- fail (printf "config is not valid TOML: %s" $config.Error) -}}
{{- end -}}
{{- if not (and (hasKey $config "cluster") $config.backends) -}}
  {{- fail "config needs a [cluster] table, which may be empty, and a [backends.NAME] table" -}}
{{- end -}}
{{- $defaults := dict "front_ends" (list "flexvolume") "namespace" "flexdriver" "http_port" 9470 -}}
{{- $config = merge $config (dict "cluster" $defaults "state_dir" "/var/lib/flexdriver") -}}
{{- $frontEnds := $config.cluster.front_ends -}}
{{- if or (not (kindIs "slice" $frontEnds)) (without $frontEnds "flexvolume" "csi") -}}
  {{- fail "config: cluster.front_ends must be a list of \"flexvolume\", \"csi\" or both" -}}
{{- end -}}
{{- if ne $config.cluster.namespace .Release.Namespace -}}
  {{- fail (printf "install with --namespace %s, or set cluster.namespace in the config" $config.cluster.namespace) -}}
{{- end -}}
{{- toJson $config -}}
{{- end -}}

{{/* A file's manifests, in the release's namespace. Takes (list ROOT PATH). */}}
{{- define "flexdriver.file" -}}
{{- $root := first . -}}
{{- $root.Files.Get (last .) | replace "namespace: flexdriver" (printf "namespace: %q" $root.Release.Namespace) -}}
{{- end -}}

{{/* Sets a pod template's images and, if it has one, its plugin directory. Takes (list ROOT TEMPLATE DIR). */}}
{{- define "flexdriver.fillIn" -}}
{{- $root := index . 0 -}}
{{- $template := index . 1 -}}
{{- $dir := index . 2 -}}
{{- $image := $root.Values.image -}}
{{- range $template.spec.containers -}}
  {{- $_ := set . "image" (printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion)) -}}
{{- end -}}
{{- range $image.pullSecrets -}}
  {{- $_ := set $template.spec "imagePullSecrets" (append ($template.spec.imagePullSecrets | default list) (dict "name" .)) -}}
{{- end -}}
{{- range $template.spec.volumes -}}
  {{- if eq .name "plugins" -}}
    {{- $_ := set .hostPath "path" $dir -}}
    {{- $_ = set $template.metadata.annotations "flexdriver.io/plugin-dir" $dir -}}
  {{- end -}}
{{- end -}}
{{- end -}}
