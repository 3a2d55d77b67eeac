// Gives each clickable row a command of its own, without arguments. The editor forgets a row's arguments as soon as
// a redraw begins, so while an agent keeps the view busy, clicks would fail.
import * as vscode from "vscode";
import type { Row } from "./rows";

interface Click {
  id: string;
  row: Row;
  drawnAt: number;
  registration: vscode.Disposable;
}

/** How long a row may stay on screen after its replacement was asked for. */
const graceMs = 30_000;

export class Clicks {
  private readonly byKey = new Map<string, Click>();
  /** When the rows of a sandbox, by its id, or all rows, under "", were last made stale. */
  private readonly staleSince = new Map<string, number>();
  private made = 0;

  /** Rows with the same key must mean the same. The key of a sandbox's row begins with its id. */
  commandFor(key: string, command: string, row: Row): vscode.Command {
    const id = `berth.row.${++this.made}`;
    const click: Click = this.byKey.get(key) ?? {
      id,
      row,
      drawnAt: 0,
      registration: vscode.commands.registerCommand(id, () => vscode.commands.executeCommand(`berth.${command}`, click.row)),
    };
    this.byKey.set(key, Object.assign(click, { row, drawnAt: Date.now() }));
    return { command: click.id, title: "" };
  }

  /** Notes a redraw, and drops the commands of rows that an earlier one did not bring back. */
  redrawing(scope: string): void {
    const last = this.staleSince.get(scope) ?? 0;
    if (Date.now() - last < graceMs) return;
    for (const [key, click] of this.byKey) {
      if (key.startsWith(scope) && click.drawnAt < last) {
        click.registration.dispose();
        this.byKey.delete(key);
      }
    }
    this.staleSince.set(scope, Date.now());
  }

  dispose(): void {
    for (const { registration } of this.byKey.values()) registration.dispose();
  }
}
