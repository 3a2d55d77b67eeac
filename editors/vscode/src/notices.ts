// Tells of what needs the user, each with the action that answers it. The view keeps the same as rows.
import * as vscode from "vscode";
import type { Connection } from "./connection";
import type { Context } from "./context";
import { notify, type Level } from "./dialogs";
import { isActive, type Project } from "./project";
import type { Run } from "./protocol";
import type { Sandbox } from "./sandbox";
import { count, printable, withHint } from "./text";
import { otherPlaces, type Row } from "./view/rows";

const awaitedKey = "runsToAnnounce";
/** A sandbox decides how often these come. Past this many of a kind in a minute, only the view shows them. */
const maxPerMinute = 3;
/** The host's own warnings have no rows, only the log. */
const maxMessagesPerMinute = 20;
const minuteMs = 60_000;

const invoke = (command: string, row: Row) => () => vscode.commands.executeCommand(`berth.${command}`, row);

export class Notices {
  /** The runs that were seen at work. It outlasts a reload, during which one may end. */
  private readonly awaited: Set<string>;
  private readonly told = new Set<string>();
  private readonly recent = new Map<string, number[]>();

  constructor(private readonly ctx: Context) {
    this.awaited = new Set(ctx.extension.workspaceState.get<string[]>(awaitedKey, []));
    ctx.own(
      ctx.events.connecting.event(({ project, connection }) => this.listen(project, connection)),
      ctx.events.run.event(({ project, run }) => this.followRun(project, run)),
    );
  }

  private listen(project: Project, connection: Connection): void {
    const { ctx } = this;
    connection.on("window/showMessage", ({ type, message }) => {
      project.log(message);
      const text = printable(message);
      if (this.withinRate("message", maxMessagesPerMinute)) notify(ctx, type === 1 ? "error" : "warning", text, { "Show Log": () => ctx.output.show(true) });
    });
    connection.on("watch/didAlert", (alert) => {
      const sandbox = project.named(alert.sandbox);
      if (!sandbox || !this.isNews(sandbox, "alert", alert.path)) return;
      notify(ctx, "warning", `${sandbox.name} changed ${alert.path}: ${alert.reason}.`, { "Show File": invoke("showAlert", { kind: "alert", sandbox, alert }) });
    });
    connection.on("watch/didOverlap", (overlap) => {
      const sandbox = project.named(overlap.sandboxes[0] ?? "");
      if (!sandbox) return;
      const places = [sandbox.name, ...otherPlaces(sandbox, overlap)].join(" and in ");
      if (!this.isNews(sandbox, "overlap", `${overlap.path} ${places}`)) return;
      notify(ctx, "warning", `${overlap.path} has changed in ${places}, so a merge may conflict.`, { Compare: invoke("compare", { kind: "overlap", sandbox, overlap }) });
    });
    connection.on("net/didRefuse", (refusal) => {
      const sandbox = project.named(refusal.sandbox);
      if (!sandbox || !this.isNews(sandbox, "refusal", `${refusal.host}:${refusal.port}`)) return;
      notify(ctx, "warning", `${sandbox.name} was blocked from ${refusal.host}:${refusal.port}: ${refusal.reason}.`, {
        Allow: !!refusal.rule && invoke("allow", { kind: "refusal", sandbox, refusal }),
      });
    });
    connection.on("port/didListen", ({ sandbox: name, port }) => {
      const sandbox = project.named(name);
      if (!sandbox || !this.isNews(sandbox, "port", String(port))) return;
      notify(ctx, "info", `${sandbox.name} is listening on port ${port}.`, { "Open in Browser": invoke("openPort", { kind: "port", sandbox, port }) });
    });
  }

  private isNews(sandbox: Sandbox, kind: string, subject: string): boolean {
    const key = `${sandbox.id} ${kind} ${subject}`;
    if (this.told.has(key) || !this.withinRate(`${sandbox.id} ${kind}`)) return false;
    this.told.add(key);
    return true;
  }

  private withinRate(kind: string, limit = maxPerMinute): boolean {
    const times = (this.recent.get(kind) ?? []).filter((time) => Date.now() - time < minuteMs);
    if (times.length >= limit) return false;
    this.recent.set(kind, [...times, Date.now()]);
    return true;
  }

  private followRun(project: Project, run: Run): void {
    if (isActive(run) === this.awaited.has(run.id)) return;
    if (isActive(run)) {
      this.awaited.add(run.id);
    } else {
      this.awaited.delete(run.id);
      this.announce(project, run);
    }
    void this.ctx.extension.workspaceState.update(awaitedKey, [...this.awaited]);
  }

  private announce(project: Project, run: Run): void {
    const row: Row = { kind: "run", project, run };
    const [level, message] = outcome(run);
    const review = { Review: !run.merge && !run.removed && invoke("review", row) };
    const output = { "Show Output": invoke("showOutput", row) };
    const login = { "Log In…": !!run.hint?.includes("berth login") && invoke("login", row) };
    notify(this.ctx, level, message, run.status === "failed" ? { ...login, ...output, ...review } : { ...review, ...output });
  }
}

function outcome(run: Run): [Level, string] {
  const who = `${run.agent} in ${run.sandbox}`;
  if (run.status === "cancelled") return ["info", `${who} was cancelled. Its work so far is kept.`];
  if (run.status === "needsInput") return ["warning", `${who} asks: ${printable(run.question ?? "")}`];
  if (run.status !== "succeeded") return ["error", withHint(`${who} ${run.status === "failed" ? "failed" : "was interrupted"}: ${printable(run.error ?? "")}`, run.hint)];
  const commits = run.commits.length > 0 ? `, with ${count(run.commits.length, "commit")}` : "";
  return ["info", `${who} has finished${commits}${run.merge ? `, merged into ${run.merge.into}` : ""}.`];
}
