{{/*
This template gives, as JSON, what the chart reads from the run configuration:
  files     the text of each file, by its path beside the configuration
  binary    the bytes of those files that are not UTF-8 text, in base64
  settings  the --set options of all services
  services  each workload's part, role and merged values, and its pool, source, device or port
  replays   whether the source gives whole events, whose files every service looks at
  checksum  a value that changes with anything that the services of one run must agree on
*/}}
{{- define "daqmill.experiment" -}}
{{- if not (semverCompare ">=3.17.0-0" .Capabilities.HelmVersion.Version) -}}
  {{- fail (printf "this chart needs Helm 3.17 or later, and this is Helm %s" .Capabilities.HelmVersion.Version) -}}
{{- end -}}
{{- include "daqmill.checkInput" . -}}
{{- /* After --reuse-values, a release of 0.1.0 lacks `device` and `devices`, and their defaults. */ -}}
{{- $ofAllDevices := merge (deepCopy (.Values.device | default dict)) (dict "storage" (dict "size" "1Gi")) -}}
{{- $files := dict -}}
{{- include "daqmill.flatten" (list $files "" .Values.files) -}}
{{- $_ := set $files "daqmill.toml" (.Values.config | default (.Files.Get "files/simulated.toml")) -}}
{{- $binary := include "daqmill.binary" (list $ $files) | fromJson -}}
{{- $tables := dict -}}
{{- include "daqmill.read" (list $files "daqmill.toml" $tables) -}}
{{- range .Values.settings -}}
  {{- include "daqmill.apply" (list $tables .) -}}
{{- end -}}
{{- $spelt := include "daqmill.spellings" $tables | fromJson -}}
{{- $top := include "daqmill.lower" $tables | fromJson -}}

{{- $settings := append .Values.settings (printf "%s=/data" ($spelt.output | default "output")) -}}
{{- if not $top.partition -}}
  {{- $partition := regexReplaceAll "^([0-9])" (replace "." "_" .Release.Name) "r${1}" | trunc 48 -}}
  {{- $settings = append $settings (printf "partition=%q" $partition) -}}
{{- end -}}
{{- $taps := include "daqmill.taps" (list $ ((include "daqmill.lower" ($top.replicas | default dict) | fromJson).tap | default 1 | int)) -}}
{{- $services := concat (list (dict "part" "controller" "role" "controller" "own" (list .Values.controller))) (fromJsonArray $taps) -}}

{{- $sources := required "config: it has no [sources]; give it with --set-file config=FILE" $top.sources -}}
{{- range $name, $_ := .Values.sources -}}
  {{- if not (hasKey $sources $name) -}}
    {{- fail (printf "sources.%s: the configuration has only %s" $name (keys $sources | sortAlpha | join ", ")) -}}
  {{- end -}}
{{- end -}}
{{- $replays := false -}}
{{- range $name, $table := $sources -}}
  {{- $source := include "daqmill.lower" $table | fromJson -}}
  {{- $replays = or $replays (has (toString $source.format | lower) (list "run" "podio")) -}}
  {{- $url := $source.url | default "" | toString -}}
  {{- $key := printf "%s.%s.%s" $spelt.sources $name (include "daqmill.spellings" $table | fromJson).url -}}
  {{- $own := get $.Values.sources $name | default dict -}}
  {{- $service := dict "part" (print "seb-" $name) "role" (print "seb:" $name) "source" $name "own" (list $.Values.seb $own) -}}
  {{- $listens := or (hasPrefix "udp://" (lower $url)) $source.listen -}}
  {{- if and $own.expose (not $listens) -}}
    {{- $port := required (printf "sources.%s.expose.port: is missing, and the source's url listens on none" $name) $own.expose.port -}}
    {{- $_ := set $service "port" (dict "port" $port "protocol" ($own.expose.protocol | default "TCP")) -}}
  {{- else if $own.expose -}}
    {{- $port := regexFind "[0-9]+$" (trimSuffix "/" $url) -}}
    {{- $_ := set $service "port" (dict "port" (atoi $port) "protocol" (upper (trunc 3 $url))) -}}
    {{- $settings = append $settings (printf "%s=%s://0.0.0.0:%s" $key (trunc 3 $url) $port) -}}
  {{- else if and $listens (not (dig "hostNetwork" $.Values.seb.hostNetwork $own)) -}}
    {{- fail (printf "sources.%s: no front end can reach %s in a pod; set sources.%s.expose.type to NodePort or LoadBalancer, or sources.%s.hostNetwork to true" $name $url $name $name) -}}
  {{- else if and $url $.Values.input (not (regexMatch "^[/~]|://" $url)) (not (hasKey $files (clean $url))) -}}
    {{- $settings = append $settings (printf "%s=/input/%s" $key $url) -}}
  {{- end -}}
  {{- $services = append $services $service -}}
{{- end -}}

{{- $devices := include "daqmill.devices" $top | fromJsonArray -}}
{{- range $name, $_ := .Values.devices -}}
  {{- if not (has $name $devices) -}}
    {{- fail (printf "devices.%s: the configuration has no such module without ports" $name) -}}
  {{- end -}}
{{- end -}}
{{- range $devices -}}
  {{- $own := list $ofAllDevices (get ($.Values.devices | default dict) . | default dict) -}}
  {{- $services = append $services (dict "part" (print "device-" .) "role" (print "device:" .) "device" . "own" $own) -}}
{{- end -}}

{{- $pools := include "daqmill.pools" $top | fromJsonArray -}}
{{- range $name, $_ := .Values.workers -}}
  {{- if not (has $name $pools) -}}
    {{- fail (printf "workers.%s: the configuration needs only %s" $name (join ", " $pools)) -}}
  {{- end -}}
{{- end -}}
{{- range $pools -}}
  {{- $role := has . (list "atp" "unfolder" "mapper" "folder") | ternary . (print "mapper:" .) -}}
  {{- $own := list (dict "replicas" (get ($top.replicas | default dict) . | default 1)) (get $.Values.workers . | default dict) -}}
  {{- $services = append $services (dict "part" (replace ":" "-" $role) "role" $role "pool" . "own" $own) -}}
{{- end -}}

{{- range $index, $service := $services -}}
  {{- $values := mergeOverwrite (dict "image" (include "daqmill.image" $)) (deepCopy $.Values.services) -}}
  {{- range $service.own -}}
    {{- $values = mergeOverwrite $values (deepCopy .) -}}
  {{- end -}}
  {{- /* Pods on their node's network share its ports, so each of them gets other numbers. */ -}}
  {{- $step := $values.hostNetwork | default false | ternary $index 0 -}}
  {{- $_ := set $values "ports" (merge ($values.ports | default dict) (dict "http" (add 8080 $step) "data" (add 7600 $step))) -}}
  {{- $_ := set $service "values" $values -}}
{{- end -}}
{{- $checksum := list (merge (deepCopy $binary) $files) $settings | toJson | sha256sum -}}
{{- dict "files" $files "binary" $binary "settings" $settings "services" $services "replays" $replays "checksum" $checksum | toJson -}}
{{- end -}}

{{/* Takes (list $ COUNT), and gives the tap and any writers that share its volume. */}}
{{- define "daqmill.taps" -}}
{{- $count := last . -}}
{{- $ := first . -}}
{{- $own := list $.Values.tap -}}
{{- $writers := list -}}
{{- if gt $count 1 -}}
  {{- if ne $.Values.tap.storage.accessMode "ReadWriteMany" -}}
    {{- $labels := dict "app.kubernetes.io/instance" $.Release.Name "daqmill/role" "tap" -}}
    {{- $together := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" $labels) -}}
    {{- $own = append $own (dict "affinity" (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (list $together)))) -}}
  {{- end -}}
  {{- $claim := $.Values.tap.storage.existingClaim | default (printf "data-%s-0" (include "daqmill.name" (list $ "tap"))) -}}
  {{- range until $count -}}
    {{- $shared := append $own (dict "storage" (dict "existingClaim" $claim)) -}}
    {{- $writers = append $writers (dict "part" (print "writer-" .) "role" (print "tap:" .) "own" $shared) -}}
  {{- end -}}
{{- end -}}
{{- prepend $writers (dict "part" "tap" "role" "tap" "own" $own) | toJson -}}
{{- end -}}

{{/* Refuses a wrong input volume. Pods would wait for it, and say so only in their events. */}}
{{- define "daqmill.checkInput" -}}
{{- range $kind, $volume := .Values.input -}}
  {{- if not (kindIs "map" $volume) -}}
    {{- fail (printf "input.%s: input is a volume, such as input.persistentVolumeClaim.claimName=CLAIM or input.hostPath.path=DIRECTORY" $kind) -}}
  {{- end -}}
{{- end -}}
{{- with (.Values.input.persistentVolumeClaim).claimName -}}
  {{- $namespace := $.Release.Namespace -}}
  {{- $seen := lookup "v1" "ServiceAccount" $namespace "default" -}}
  {{- if and $seen (not (lookup "v1" "PersistentVolumeClaim" $namespace .)) -}}
    {{- fail (printf "input: namespace %s has no claim %q; `kubectl get pvc` lists those that it has" $namespace .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Gives the modules without ports: those that have no inputs, and that nothing reads. */}}
{{- define "daqmill.devices" -}}
{{- $wired := list -}}
{{- range .sources -}}
  {{- $url := (include "daqmill.lower" . | fromJson).url | default "" | toString -}}
  {{- if hasPrefix "module://" (lower $url) -}}
    {{- $wired = append $wired (substr 9 (len $url) $url | splitList "." | first) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $table := .modules -}}
  {{- range (include "daqmill.lower" $table | fromJson).inputs -}}
    {{- $wired = concat $wired (list $name (toString . | splitList "." | first)) -}}
  {{- end -}}
{{- end -}}
{{- $devices := list -}}
{{- range $name, $_ := .modules -}}
  {{- if not (has $name $wired) -}}{{- $devices = append $devices $name -}}{{- end -}}
{{- end -}}
{{- toJson $devices -}}
{{- end -}}

{{/* Gives the pools that may have work. Only daqmill knows which do, and the others stay idle. */}}
{{- define "daqmill.pools" -}}
{{- $pools := list "atp" -}}
{{- range .stages -}}
  {{- $pools = append $pools (include "daqmill.lower" . | fromJson).pool -}}
{{- else -}}
  {{- range .factories -}}
    {{- $pools = append $pools ((include "daqmill.lower" . | fromJson).pool | default "mapper") -}}
  {{- end -}}
  {{- range $table, $pool := dict "unfolders" "unfolder" "triggers" "mapper" "processors" "mapper" "folders" "folder" -}}
    {{- if get $ $table -}}{{- $pools = append $pools $pool -}}{{- end -}}
  {{- end -}}
{{- end -}}
{{- uniq $pools | toJson -}}
{{- end -}}

{{/* Takes (list FILES PREFIX TREE), and adds each file of TREE to FILES under its whole name.
This is needed because Helm reads the dot in files.analysis.py as a further level. */}}
{{- define "daqmill.flatten" -}}
{{- range $name, $value := last . -}}
  {{- $path := print (index $ 1) $name -}}
  {{- if kindIs "map" $value -}}
    {{- include "daqmill.flatten" (list (first $) (print $path ".") $value) -}}
  {{- else -}}
    {{- $_ := set (first $) (clean $path) $value -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ FILES), and gives those that are not UTF-8 text, in base64. Helm stores its
values as JSON, which replaces such bytes. After --reuse-values, they come from the ConfigMap. */}}
{{- define "daqmill.binary" -}}
{{- $files := last . -}}
{{- $ := first . -}}
{{- $stored := dig "binaryData" dict (lookup "v1" "ConfigMap" $.Release.Namespace (include "daqmill.name" (list $ "experiment"))) -}}
{{- $binary := dict -}}
{{- range $path, $content := $files -}}
  {{- $earlier := get $stored (include "daqmill.fileKey" $path) -}}
  {{- $text := toString $content -}}
  {{- if ne $text (list $text | toJson | fromJsonArray | first) -}}
    {{- $_ := set $binary $path (b64enc $text) -}}
  {{- else if and $earlier (eq $text (b64dec $earlier | list | toJson | fromJsonArray | first)) -}}
    {{- $_ := set $binary $path $earlier -}}
  {{- end -}}
{{- end -}}
{{- toJson $binary -}}
{{- end -}}

{{/* Takes a dict with a `text`, and sets its `tables`. An older Helm lacks the function, and would
refuse the chart before it could say which Helm it needs, so the call is hidden from its parser. */}}
{{- define "daqmill.parse" -}}
{{- tpl `{{ $_ := set . "tables" (fromToml .text) }}` . -}}
{{- end -}}

{{/* Takes (list FILES PATH TABLES), and merges that file into TABLES after those that it includes. */}}
{{- define "daqmill.read" -}}
{{- $files := first . -}}
{{- $path := index . 1 -}}
{{- if not (hasKey $files $path) -}}
  {{- fail (printf "include: %s is missing; add --set-file files.%s=%s" $path $path $path) -}}
{{- end -}}
{{- $file := dict "text" (get $files $path | trimPrefix "\ufeff") -}}
{{- include "daqmill.parse" $file -}}
{{- $tables := $file.tables -}}
{{- with $tables.Error -}}
  {{- $key := eq $path "daqmill.toml" | ternary "config" (print "files." $path) -}}
  {{- $fix := contains "=" (get $files $path) | ternary "" (printf "; give a file with --set-file %s=FILE, not --set" $key) -}}
  {{- fail (printf "%s: not valid TOML (%s)%s" $key . $fix) -}}
{{- end -}}
{{- $included := (include "daqmill.lower" $tables | fromJson).include | default list -}}
{{- range kindIs "string" $included | ternary (list $included) $included -}}
  {{- include "daqmill.read" (list $files (printf "%s/%s" (dir $path) . | clean) (last $)) -}}
{{- end -}}
{{- include "daqmill.rebase" (list (dir $path) $tables) -}}
{{- $_ := mergeOverwrite (last .) $tables -}}
{{- end -}}

{{/* Takes (list DIRECTORY TABLES), and makes each relative `url` start from DIRECTORY. */}}
{{- define "daqmill.rebase" -}}
{{- range $key, $value := last . -}}
  {{- if kindIs "map" $value -}}
    {{- include "daqmill.rebase" (list (first $) $value) -}}
  {{- else if and (eq (lower $key) "url") (not (regexMatch "^[/~]|://" (toString $value))) -}}
    {{- $_ := set (last $) $key (printf "%s/%s" (first $) $value | clean) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list TABLES SETTING), and applies the setting as daqmill's --set does. */}}
{{- define "daqmill.apply" -}}
{{- $setting := splitn "=" 2 (last .) -}}
{{- $line := dict "text" (last .) -}}
{{- include "daqmill.parse" $line -}}
{{- if $line.tables.Error -}}
  {{- $line = dict "text" (printf "%s = %s" $setting._0 (trim $setting._1 | toJson)) -}}
  {{- include "daqmill.parse" $line -}}
{{- end -}}
{{- $_ := mergeOverwrite (first .) $line.tables -}}
{{- end -}}

{{/* Keys of the configuration may be in any letter case. The next two templates give JSON
in which the keys are in lower case. */}}
{{- define "daqmill.lower" -}}
{{- $table := dict -}}
{{- range $key, $value := . -}}{{- $_ := set $table (lower $key) $value -}}{{- end -}}
{{- toJson $table -}}
{{- end -}}

{{- define "daqmill.spellings" -}}
{{- $table := dict -}}
{{- range $key, $_ := . -}}{{- $_ := set $table (lower $key) $key -}}{{- end -}}
{{- toJson $table -}}
{{- end -}}
