// What projects tell the rest of the extension, so that they need not know who shows it.
import * as vscode from "vscode";
import type { Connection } from "./connection";
import type { Project } from "./project";
import type { Action, Run, WatchEvent } from "./protocol";
import type { Sandbox } from "./sandbox";

export type Edits = Pick<WatchEvent, "changes" | "resync"> & { sandbox: Sandbox };

export class Events {
  /** Something that the view or the status bar shows has changed. */
  readonly changed = new vscode.EventEmitter<void>();
  /** A connection is about to be initialized. Listeners on it end with it. */
  readonly connecting = new vscode.EventEmitter<{ project: Project; connection: Connection }>();
  readonly edits = new vscode.EventEmitter<Edits>();
  /** A sandbox's base may have moved. */
  readonly base = new vscode.EventEmitter<Sandbox>();
  /** A run is listed, or has changed. The same state may come again. */
  readonly run = new vscode.EventEmitter<{ project: Project; run: Run }>();
  /** The user has chosen one of an error's actions. */
  readonly remedy = new vscode.EventEmitter<Action>();
}
