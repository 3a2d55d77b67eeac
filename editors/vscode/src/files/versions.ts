// The read-only sides of a diff. A file system rather than a text provider, so that images and encodings work.
import * as vscode from "vscode";
import { isKind } from "../connection";
import type { Context } from "../context";
import type { Sandbox } from "../sandbox";
import { onFile, readWhole } from "./access";
import { versionScheme, type Version } from "./uri";

function readOnly(): never {
  throw vscode.FileSystemError.NoPermissions("This version of the file is read-only.");
}

export class FileVersions implements vscode.FileSystemProvider {
  private readonly changes = new vscode.EventEmitter<vscode.FileChangeEvent[]>();
  readonly onDidChangeFile = this.changes.event;
  readonly readDirectory = () => [];
  readonly createDirectory = readOnly;
  readonly writeFile = readOnly;
  readonly delete = readOnly;
  readonly rename = readOnly;

  constructor(private readonly ctx: Context) {
    ctx.own(
      vscode.workspace.registerFileSystemProvider(versionScheme, this, { isCaseSensitive: true, isReadonly: true }),
      ctx.events.base.event((sandbox) => this.tell(sandbox, "base")),
      ctx.events.edits.event(({ sandbox }) => this.tell(sandbox, "current")),
    );
  }

  watch(): vscode.Disposable {
    return vscode.Disposable.from();
  }

  /** A version has no time of its own. The present makes the editor read it whenever it is told to. */
  stat(): vscode.FileStat {
    return { type: vscode.FileType.File, size: 0, ctime: 0, mtime: Date.now() };
  }

  async readFile(uri: vscode.Uri): Promise<Uint8Array> {
    const version = uri.query as Version;
    if (version === "absent") return new Uint8Array();
    return onFile(this.ctx, uri, async (sandbox, file) => {
      try {
        return (await readWhole(sandbox, file, version === "base")).data;
      } catch (error) {
        if (isKind(error, "notFound")) return new Uint8Array();
        throw error;
      }
    });
  }

  private tell(sandbox: Sandbox, version: Version): void {
    const open = vscode.workspace.textDocuments.filter(({ uri }) => uri.scheme === versionScheme && uri.authority === sandbox.id && uri.query === version);
    if (sandbox.running && open.length > 0) this.changes.fire(open.map(({ uri }) => ({ type: vscode.FileChangeType.Changed, uri })));
  }
}
