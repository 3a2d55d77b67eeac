// One `berth serve` process, with the protocol's types on its requests and notifications.
import { spawn, type ChildProcessWithoutNullStreams } from "node:child_process";
import * as rpc from "vscode-jsonrpc/node";
import type { ErrorData, Notifications, ProgressValue, Requests } from "./protocol";

export type Method = keyof Requests;
export type Params<M extends Method> = Requests[M]["params"];
export type Result<M extends Method> = Requests[M]["result"];

export class BerthError extends Error {
  constructor(
    message: string,
    readonly data: ErrorData,
  ) {
    super(message);
  }
}

export function isKind(error: unknown, ...kinds: ErrorData["kind"][]): error is BerthError {
  return error instanceof BerthError && kinds.includes(error.data.kind);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export class Disconnected extends BerthError {
  constructor() {
    super("berth is not connected", { kind: "unavailable", hint: "it reconnects by itself; try again in a moment" });
  }
}

export interface RequestOptions {
  token?: rpc.CancellationToken;
  onProgress?: (value: ProgressValue) => void;
  /** Fail rather than start a stopped sandbox. Whatever the user did not ask for must have this. */
  passive?: boolean;
}

const progress = new rpc.ProgressType<ProgressValue>();

export class Connection {
  /** Settles when the process has ended, with the last that it said. */
  readonly closed: Promise<string>;
  private readonly child: ChildProcessWithoutNullStreams;
  private readonly wire: rpc.MessageConnection;
  private readonly listeners = new Map<string, Set<(params: never) => void>>();
  private tokens = 0;

  constructor(binary: string, log: (line: string) => void) {
    // `initialize` names the project, so nothing depends on a directory that a workspace controls.
    this.child = spawn(binary, ["serve"], { cwd: "/" });
    this.wire = rpc.createMessageConnection(this.child.stdout, this.child.stdin);
    this.wire.onError(([error]) => log(error.message));
    this.wire.onNotification((method, params) => {
      for (const listener of this.listeners.get(method) ?? []) listener(params as never);
    });
    let said = "";
    this.child.stderr.setEncoding("utf8").on("data", (text: string) => {
      said = (said + text).slice(-2000);
      log(text.trimEnd());
    });
    this.child.on("error", (error) => (said = error.message));
    this.closed = new Promise((resolve) => {
      this.child.on("close", (code, signal) => {
        this.wire.dispose();
        resolve(said.trim() || `${binary} serve ended with ${signal ?? code ?? "no status"}`);
      });
    });
    this.wire.listen();
  }

  /** Rejects with a BerthError, whatever went wrong. */
  async request<M extends Method>(method: M, params: Params<M>, options: RequestOptions = {}): Promise<Result<M>> {
    const workDoneToken = options.onProgress && `progress-${++this.tokens}`;
    let reports: rpc.Disposable | undefined;
    try {
      if (workDoneToken && options.onProgress) reports = this.wire.onProgress(progress, workDoneToken, options.onProgress);
      const sent = { ...params, workDoneToken, passive: options.passive };
      return await this.wire.sendRequest<Result<M>>(method, sent, options.token ?? rpc.CancellationToken.None);
    } catch (error) {
      const data = error instanceof rpc.ResponseError ? (error.data as ErrorData | undefined) : undefined;
      throw data ? new BerthError(messageOf(error), data) : new Disconnected();
    } finally {
      reports?.dispose();
    }
  }

  on<M extends keyof Notifications>(method: M, listener: (params: Notifications[M]) => void): rpc.Disposable {
    const listeners = this.listeners.get(method) ?? new Set();
    this.listeners.set(method, listeners.add(listener));
    return { dispose: () => listeners.delete(listener) };
  }

  /** Requests and attached commands end. Sandboxes and runs belong to the host, and go on. */
  dispose(): void {
    this.child.kill();
  }
}
