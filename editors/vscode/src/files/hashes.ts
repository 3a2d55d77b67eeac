// Remembers which content each file's next save is meant to replace.
import * as vscode from "vscode";
import type { Context } from "../context";
import { liveScheme } from "./uri";

const stateKey = "hashesOfUnsavedFiles";

export class Hashes {
  private readonly lastSeen = new Map<string, string>();
  /** For a document with unsaved edits, what they began from. It outlasts later reads, and a reload as the edits do. */
  private readonly editedFrom: Map<string, string>;

  constructor(private readonly ctx: Context) {
    this.editedFrom = new Map(ctx.extension.workspaceState.get<[string, string][]>(stateKey, []));
    ctx.own(
      vscode.workspace.onDidChangeTextDocument(({ document }) => {
        if (document.uri.scheme !== liveScheme) return;
        const key = document.uri.toString();
        this.pin(key, document.isDirty ? this.expected(document.uri) : undefined);
      }),
      vscode.workspace.onDidCloseTextDocument(({ uri, isDirty }) => {
        // A change of language closes a document too, and opens it again.
        if (uri.scheme === liveScheme && !isDirty) this.pin(uri.toString(), undefined);
      }),
    );
  }

  /** Unsaved edits whose origin is unknown, as after a move or a deletion, may replace no file unasked. */
  guard(uri: vscode.Uri): { ifHash?: string; ifAbsent?: boolean } {
    const ifHash = this.expected(uri);
    const unsaved = vscode.workspace.textDocuments.some((document) => document.isDirty && document.uri.toString() === uri.toString());
    return !ifHash && unsaved ? { ifAbsent: true } : { ifHash };
  }

  private expected(uri: vscode.Uri): string | undefined {
    return this.editedFrom.get(uri.toString()) ?? this.lastSeen.get(uri.toString());
  }

  read(uri: vscode.Uri, hash: string | undefined): void {
    if (hash) this.lastSeen.set(uri.toString(), hash);
    else this.lastSeen.delete(uri.toString());
  }

  /** Without a hash, the editor has deleted or moved the file. */
  wrote(uri: vscode.Uri, hash: string | undefined): void {
    this.read(uri, hash);
    if (this.editedFrom.has(uri.toString())) this.pin(uri.toString(), hash);
  }

  private pin(key: string, hash: string | undefined): void {
    if (this.editedFrom.get(key) === hash) return;
    if (hash) this.editedFrom.set(key, hash);
    else this.editedFrom.delete(key);
    void this.ctx.extension.workspaceState.update(stateKey, [...this.editedFrom]);
  }
}
