# Any image of Debian or Ubuntu that has Node 22 or later will do as the base.
# berth adds the user and ignores the entry point, so neither is set here.
ARG BASE=node:22-bookworm-slim
FROM ${BASE}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates curl g++ git git-lfs jq less make openssh-client procps \
      python3 python3-pip python3-venv ripgrep rsync unzip xz-utils \
 && rm -rf /var/lib/apt/lists/*

ENV LANG=C.UTF-8 COREPACK_ENABLE_DOWNLOAD_PROMPT=0
RUN if command -v corepack; then corepack enable pnpm; fi
