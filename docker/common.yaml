# What every container shares. The other files extend it.
#
# They pass ARGS to `env -S`, which splits it at unquoted spaces. In a `command` string, Compose
# would drop everything from the first & or ; without a message.
services:
  hardened:
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    stop_grace_period: 90s # A tracker may take 60 s to send its last rows.
