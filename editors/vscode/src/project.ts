// One workspace folder: its connection, which comes back by itself, and its sandboxes and runs.
import * as vscode from "vscode";
import { BinaryMissing } from "./binary";
import { BerthError, Connection, Disconnected, messageOf, type Method, type Params, type RequestOptions, type Result } from "./connection";
import type { Events } from "./events";
import type { Capabilities, Run, Sandbox as Info } from "./protocol";
import { Sandbox } from "./sandbox";
import { Throttle } from "./throttle";

export interface Surroundings {
  readonly events: Events;
  readonly version: string;
  readonly projects: readonly Project[];
  binary(): string;
  log(line: string): void;
}

const firstRetryMs = 250;
const lastRetryMs = 30_000;
/** A connection that has lasted this long was sound, so the next wait is the shortest again. */
const soundMs = 10_000;

export function isActive(run: Run): boolean {
  return run.status === "queued" || run.status === "running" || run.status === "waiting";
}

export class Project {
  /** A duplicate is a second folder of a project that is shown already. */
  state: "connecting" | "ready" | "lost" | "missing" | "duplicate" = "connecting";
  /** Why it is lost, or its binary missing. */
  problem = "";
  /** The path that identifies it, once that is known. */
  root = "";
  capabilities: Capabilities = { backends: [], checkouts: [] };
  needsTrust = false;
  readonly sandboxes = new Map<string, Sandbox>();
  readonly runs = new Map<string, Run>();
  /** Settles when the latest attempt to connect has succeeded or failed. */
  attempt = Promise.resolve();

  private connection: Connection | undefined;
  private retry: NodeJS.Timeout | undefined;
  private retryMs = firstRetryMs;
  /** For each listing under way, the sandboxes whose news may be later than it. */
  private readonly overtaken = new Set<Set<string>>();
  private readonly configWatcher: vscode.FileSystemWatcher;
  private readonly relisting = new Throttle(100, () => this.listSandboxes().catch((error: unknown) => this.log(`list sandboxes: ${messageOf(error)}`)));

  constructor(
    readonly folder: vscode.WorkspaceFolder,
    private readonly around: Surroundings,
  ) {
    // The host looks for drift and for a need of trust only when it is asked.
    const watcher = (this.configWatcher = vscode.workspace.createFileSystemWatcher(new vscode.RelativePattern(folder, "{.berth,.berth/**}")));
    for (const event of [watcher.onDidCreate, watcher.onDidChange, watcher.onDidDelete]) event(() => this.refresh());
  }

  get events(): Events {
    return this.around.events;
  }

  log(line: string): void {
    this.around.log(`${this.folder.name}: ${line}`);
  }

  /** The present connection, for what cannot outlive it. */
  connected(): Connection {
    if (!this.connection) throw new Disconnected();
    return this.connection;
  }

  async request<M extends Method>(method: M, params: Params<M>, options?: RequestOptions): Promise<Result<M>> {
    return this.connected().request(method, params, options);
  }

  named(name: string): Sandbox | undefined {
    return [...this.sandboxes.values()].find((sandbox) => sandbox.name === name);
  }

  refresh(): void {
    if (this.state === "ready") this.relisting.request();
  }

  /** The sandbox that a reply has named, whose notification may still be on its way. */
  async sandbox(id: string): Promise<Sandbox> {
    if (!this.sandboxes.get(id)?.running) await this.listSandboxes();
    const sandbox = this.sandboxes.get(id);
    if (!sandbox) throw new BerthError("that sandbox has been removed", { kind: "notFound", hint: '"berth: Restore a Removed Sandbox" may bring it back' });
    return sandbox;
  }

  noteRun(run: Run): void {
    const known = this.runs.get(run.id);
    // A reply may be older than a notification, and a run that has ended stays so.
    const latest = known && !isActive(known) && isActive(run) ? known : run;
    this.runs.set(run.id, latest);
    this.events.run.fire({ project: this, run: latest });
    this.events.changed.fire();
  }

  connect(retryMs = firstRetryMs): Promise<void> {
    this.retryMs = retryMs;
    this.disconnect();
    return (this.attempt = this.open());
  }

  dispose(): void {
    this.disconnect();
    this.configWatcher.dispose();
  }

  private async open(): Promise<void> {
    let connection: Connection;
    try {
      connection = this.connection = new Connection(this.around.binary(), (line) => this.log(line));
    } catch (error) {
      this.lose(messageOf(error), error instanceof BinaryMissing ? "missing" : "lost");
      return;
    }
    const began = Date.now();
    void connection.closed.then((reason) => {
      if (this.connection !== connection) return;
      if (this.state === "ready" && Date.now() - began > soundMs) this.retryMs = firstRetryMs;
      this.lose(reason);
    });
    this.listen(connection);
    try {
      await this.initialize(connection);
    } catch (error) {
      // A process that is ending has more to say than the request that it left unanswered.
      if (this.connection === connection && !(error instanceof Disconnected)) this.lose(messageOf(error));
    }
  }

  private async initialize(connection: Connection): Promise<void> {
    const clientInfo = { name: vscode.env.appName, version: this.around.version };
    const hello = await connection.request("initialize", { rootUri: this.folder.uri.toString(), clientInfo });
    if (this.around.projects.some((other) => other !== this && other.root === hello.project)) {
      this.disconnect();
      this.enter("duplicate");
      return;
    }
    this.root = hello.project;
    this.capabilities = hello.capabilities;
    await this.listSandboxes();
    for (const run of (await connection.request("run/list", {})).runs) this.noteRun(run);
    this.log(`connected to berth ${hello.serverInfo.version ?? ""}`);
    this.enter("ready");
  }

  private listen(connection: Connection): void {
    connection.on("sandbox/didChange", ({ sandbox }) => {
      for (const ids of this.overtaken) ids.add(sandbox.id);
      this.noteSandbox(sandbox);
    });
    connection.on("run/didChange", ({ run }) => this.noteRun(run));
    connection.on("watch/didChange", ({ sandbox, changes, resync }) => this.sandboxes.get(sandbox)?.edited({ changes, resync }));
    // An ignored file raises an alert, but is no edit.
    connection.on("watch/didAlert", ({ sandbox }) => this.named(sandbox)?.refreshWork());
    connection.on("net/didRefuse", ({ sandbox }) => this.named(sandbox)?.refreshBlocked());
    this.events.connecting.fire({ project: this, connection });
  }

  private async listSandboxes(): Promise<void> {
    const overtaken = new Set<string>();
    this.overtaken.add(overtaken);
    const { sandboxes } = await this.request("sandbox/list", {}).finally(() => this.overtaken.delete(overtaken));
    for (const [id, { info }] of this.sandboxes) {
      if (!overtaken.has(id) && !sandboxes.some((listed) => listed.id === id)) this.noteSandbox({ ...info, state: "removed" });
    }
    for (const info of sandboxes) if (!overtaken.has(info.id)) this.noteSandbox(info);
    if (overtaken.size > 0) this.relisting.request();
    try {
      this.needsTrust = !(await this.request("trust/get", {})).trusted;
    } catch (error) {
      // A config with a mistake must not hide the sandboxes. The next request that needs it shows the error.
      this.needsTrust = false;
      this.log(messageOf(error));
    }
    this.events.changed.fire();
  }

  private noteSandbox(info: Info): void {
    const sandbox = this.sandboxes.get(info.id) ?? new Sandbox(this, info);
    if (info.state === "removed") this.sandboxes.delete(info.id);
    else this.sandboxes.set(info.id, sandbox);
    sandbox.update(info);
    this.events.changed.fire();
  }

  private lose(problem: string, state: "lost" | "missing" = "lost"): void {
    this.disconnect();
    this.log(`${problem}; trying again in ${this.retryMs} ms`);
    this.retry = setTimeout(() => void this.connect(Math.min(this.retryMs * 2, lastRetryMs)), this.retryMs);
    this.problem = problem;
    this.enter(state);
  }

  private disconnect(): void {
    clearTimeout(this.retry);
    this.connection?.dispose();
    this.connection = undefined;
    for (const sandbox of this.sandboxes.values()) sandbox.connectionLost();
  }

  private enter(state: Project["state"]): void {
    this.state = state;
    this.events.changed.fire();
  }
}
