version: "2"

run:
  build-tags: [verbs, long, gpu, standin, deploy, peers]
  allow-parallel-runners: true # The lock is one file for all users of a machine.

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/pinion-ps/pinion]

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
    - wastedassign

  exclusions:
    presets: [std-error-handling]
    rules:
      # cgo writes "0 == 0" into the calls that it checks.
      - {path: "internal/(verbs|cuda)/|gputest/|^python/", linters: [gocritic], text: dupSubExpr}
      # Tests build odd input on purpose.
      - {path: _test\.go, linters: [gocritic], text: appendAssign|mapKey}

  settings:
    nolintlint:
      require-explanation: true
      require-specific: true

    revive:
      rules:
        - name: exported
          arguments: [disableStutteringCheck]
        - name: package-comments
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB"}]
        - name: error-naming
        - name: error-strings
        - name: indent-error-flow
        - name: receiver-naming
        - name: superfluous-else
        - name: unreachable-code
        - name: var-naming

    # Imports point one way: apps → kv → mempool → core, and providers → core.
    # Each rule denies the whole project, and then allows what lies below it.
    depguard:
      rules:
        core:
          files: ["${config-path}/core/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core]
          deny:
            - {pkg: github.com/pinion-ps/pinion, desc: core imports no sibling}
        mempool:
          files: ["${config-path}/mempool/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/mempool]
          deny:
            - {pkg: github.com/pinion-ps/pinion, desc: mempool imports only core}
        kv:
          files: ["${config-path}/kv/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/mempool, github.com/pinion-ps/pinion/kv]
          deny:
            - {pkg: github.com/pinion-ps/pinion, desc: "kv imports only mempool and core, and names no provider"}
        # Within kv: no service imports another, the storage knows no network, and the state machines do no I/O.
        services:
          files: ["${config-path}/kv/internal/service/**"]
          list-mode: lax
          deny:
            - {pkg: github.com/pinion-ps/pinion/kv/internal/service/, desc: no service imports another}
            - {pkg: github.com/pinion-ps/pinion/kv/internal/server, desc: the server imports its services}
        storage:
          files: ["${config-path}/kv/internal/storage/**"]
          list-mode: lax
          deny:
            - {pkg: net, desc: the storage knows no network}
            - {pkg: github.com/pinion-ps/pinion/core/fabric, desc: the storage knows no network}
        state-machines:
          files: ["${config-path}/kv/internal/{commit,membership,session,version/registry}/**", "${config-path}/core/fabric/internal/failover/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: context, desc: a state machine does not block}
            - {pkg: sync, desc: a state machine has no lock}
            - {pkg: net, desc: a state machine has no socket}
            - {pkg: os, desc: a state machine does no I/O}
        ids:
          files: ["${config-path}/{kv,providers,python}/**", "!$test"]
          list-mode: lax
          deny:
            - {pkg: math/rand, desc: "forked processes draw the same numbers from it: use core.NewID"}
        # This holds a new provider until it has a rule like those below.
        providers:
          files: ["${config-path}/providers/**", "!${config-path}/providers/{all,shm,ibverbs,tcp,gdr,plugin}/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core]
          deny: &only-core
            - {pkg: github.com/pinion-ps/pinion, desc: a provider imports only core}
        shm:
          files: ["${config-path}/providers/shm/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/shm]
          deny: *only-core
        ibverbs:
          files: ["${config-path}/providers/ibverbs/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/ibverbs]
          deny: *only-core
        tcp:
          files: ["${config-path}/providers/tcp/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/tcp]
          deny: *only-core
        gdr:
          files: ["${config-path}/providers/gdr/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/gdr]
          deny: *only-core
        plugin:
          files: ["${config-path}/providers/plugin/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/plugin]
          deny: *only-core
        all:
          files: ["${config-path}/providers/all/**"]
          list-mode: lax
          allow: [github.com/pinion-ps/pinion/core, github.com/pinion-ps/pinion/providers/]
          deny:
            - {pkg: github.com/pinion-ps/pinion, desc: all imports only core and the providers}
        # Whoever writes a provider depends on these two, and so on all that they import.
        light:
          files: ["${config-path}/core/**", "${config-path}/mempool/**", "!$test", "!${config-path}/core/providertest/**"]
          list-mode: strict
          allow: [$gostd, github.com/pinion-ps/pinion, golang.org/x/sys, golang.org/x/text, github.com/dustin/go-humanize]
        light-providertest:
          files: ["${config-path}/core/providertest/**"]
          list-mode: strict
          allow:
            - $gostd
            - github.com/pinion-ps/pinion
            - golang.org/x/sys
            - github.com/dustin/go-humanize
            - github.com/stretchr/testify
            - go.uber.org/goleak
