// A run's events as plain text, in an output channel for each run.
import * as vscode from "vscode";
import { messageOf, type Connection } from "./connection";
import type { Context } from "./context";
import { isActive, type Project } from "./project";
import type { Run, RunEvent } from "./protocol";
import { inert, printable, renderEvent } from "./text";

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
    transcript.channel.append(`${inert(`${run.agent} in ${run.sandbox}${run.label ? `: ${run.label}` : ""}`)}\n\n`);
    this.byRun.set(run.id, transcript);
    return transcript;
  }

  private append(project: Project, event: RunEvent): void {
    const transcript = this.byRun.get(event.run);
    if (!transcript || event.seq <= transcript.seq) return;
    transcript.seq = event.seq;
    transcript.finished = event.type === "finished";
    const text = renderEvent(event);
    if (text !== undefined) transcript.channel.appendLine(printable(text));
    if (event.result) project.noteRun(event.result);
  }
}
