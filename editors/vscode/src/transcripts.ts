// A run's events as plain text, in an output channel for each run.
import * as vscode from "vscode";
import { messageOf, type Connection } from "./connection";
import type { Context } from "./context";
import { withHint } from "./errors";
import { isActive, type Project } from "./project";
import type { Run, RunEvent } from "./protocol";
import { count, inert, printable } from "./text";

interface Transcript {
  channel: vscode.OutputChannel;
  /** The last event that it shows. */
  seq: number;
  finished: boolean;
  /** The connection on which it is subscribed. */
  source?: Connection;
}

/** More would crowd the list of channels. The host keeps the log, so one that is dropped can be shown again. */
const maxFinished = 8;

export class Transcripts {
  private readonly byRun = new Map<string, Transcript>();

  constructor(ctx: Context) {
    ctx.own(
      ctx.events.connecting.event(({ project, connection }) => connection.on("run/event", (event) => this.append(project, event))),
      ctx.events.run.event(({ project, run }) => {
        if (isActive(run) || this.byRun.has(run.id)) this.follow(project, run);
      }),
      new vscode.Disposable(() => this.byRun.forEach(({ channel }) => channel.dispose())),
    );
  }

  show(project: Project, run: Run): void {
    this.follow(project, run).channel.show(true);
  }

  private follow(project: Project, run: Run): Transcript {
    const transcript = this.byRun.get(run.id) ?? this.begin(run);
    const connection = project.connected();
    if (!transcript.finished && transcript.source !== connection) {
      transcript.source = connection;
      connection.request("run/subscribe", { run: run.id, since: transcript.seq }).catch((error: unknown) => {
        transcript.source = undefined;
        transcript.channel.appendLine(`berth: the output cannot be followed: ${inert(messageOf(error))}`);
      });
    }
    return transcript;
  }

  private begin(run: Run): Transcript {
    for (const [id, old] of [...this.byRun].filter(([, { finished }]) => finished).slice(0, -maxFinished)) {
      old.channel.dispose();
      this.byRun.delete(id);
    }
    const transcript = { channel: vscode.window.createOutputChannel(`berth: ${run.sandbox} (${run.id})`, "plaintext"), seq: 0, finished: false };
    transcript.channel.replace(`${inert(`${run.agent} in ${run.sandbox}${run.label ? `: ${run.label}` : ""}`)}\n\n`);
    this.byRun.set(run.id, transcript);
    return transcript;
  }

  private append(project: Project, event: RunEvent): void {
    const transcript = this.byRun.get(event.run);
    if (!transcript || event.seq <= transcript.seq) return;
    transcript.seq = event.seq;
    transcript.finished = event.type === "finished";
    const text = render(event);
    if (text !== undefined) transcript.channel.appendLine(printable(text));
    if (event.result) project.noteRun(event.result);
  }
}

function render({ type, text = "", tool = "", iteration, result }: RunEvent): string | undefined {
  switch (type) {
    case "text":
    case "log":
      return text;
    case "toolCall":
      return `> ${tool} ${inert(printable(text), 200)}`;
    case "iteration":
      return iteration > 1 ? `\n== iteration ${iteration}` : undefined;
    case "retry":
    case "notice":
      return `berth: ${text}`;
    case "finished":
      return result && summary(result);
    // The summary has both.
    case "usage":
    case "error":
      return undefined;
  }
}

function summary(run: Run): string {
  const { inputTokens, outputTokens, cacheReadTokens = 0, cacheWriteTokens = 0, costUsd } = run.usage;
  const input = inputTokens + cacheReadTokens + cacheWriteTokens;
  const facts = [
    `${run.status} after ${Math.round((Date.parse(run.endedAt ?? run.startedAt) - Date.parse(run.startedAt)) / 1000)} s`,
    count(run.commits.length, "commit"),
    input + outputTokens > 0 && `${input} tokens in, ${outputTokens} out`,
    costUsd && `$${costUsd.toFixed(2)}`,
  ];
  const commits = run.commits.map(({ sha, subject }) => `   ${sha.slice(0, 8)} ${subject}`);
  return ["", `== ${facts.filter(Boolean).join(", ")}`, ...commits, ...(run.error ? [withHint(run.error, run.hint)] : [])].join("\n");
}
