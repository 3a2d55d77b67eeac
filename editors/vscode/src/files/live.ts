// The `berth:` file system. Even a worktree is read through it, so that no other extension takes its files for a project to run.
import * as vscode from "vscode";
import { isKind } from "../connection";
import type { Context } from "../context";
import { confirm, notify } from "../dialogs";
import type { Edits } from "../events";
import { ensureRunning } from "../perform";
import type { FileInfo, PathParams } from "../protocol";
import type { Sandbox } from "../sandbox";
import { retryTabs } from "../tabs";
import { onFile, readWhole } from "./access";
import { Hashes } from "./hashes";
import { fileUri, literal, liveScheme, pathOf, versionUri } from "./uri";

const { FileChangeType, FileType } = vscode;
const changeTypes = { created: FileChangeType.Created, changed: FileChangeType.Changed, deleted: FileChangeType.Deleted, renamed: FileChangeType.Changed };
const fileTypes = { file: FileType.File, directory: FileType.Directory, symlink: FileType.SymbolicLink, other: FileType.Unknown };

function typeOf(info: FileInfo): vscode.FileType {
  return fileTypes[info.type] | fileTypes[info.targetType ?? "other"];
}

export class LiveFiles implements vscode.FileSystemProvider {
  private readonly changes = new vscode.EventEmitter<vscode.FileChangeEvent[]>();
  readonly onDidChangeFile = this.changes.event;
  private readonly hashes: Hashes;
  /** What stands for a file while its sandbox is stopped, so that an open tab can still be saved. */
  private readonly lastStats = new Map<string, vscode.FileStat>();

  /** What the editor has tried to read, also in vain. At a resync it is told to read those again. */
  private readonly wanted = new Set<string>();
  private readonly offeredToStart = new Set<string>();

  constructor(private readonly ctx: Context) {
    this.hashes = new Hashes(ctx);
    ctx.own(
      vscode.workspace.registerFileSystemProvider(liveScheme, this, { isCaseSensitive: true }),
      ctx.events.edits.event((edits) => this.tell(edits)),
    );
  }

  /** Every running sandbox is watched as a whole already. */
  watch(): vscode.Disposable {
    return vscode.Disposable.from();
  }

  stat(uri: vscode.Uri): Promise<vscode.FileStat> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      const last = this.lastStats.get(uri.toString());
      if (last && !sandbox.running) return last;
      let info: FileInfo;
      try {
        info = await sandbox.project.request("fs/stat", file, { passive: true });
      } catch (error) {
        // The news of a stop may come after this reply.
        if (last && isKind(error, "stopped")) return last;
        if (isKind(error, "notFound")) this.lastStats.delete(uri.toString());
        throw error;
      }
      // A link's own time and size say nothing of what it leads to, and would keep the editor from reading that again.
      const mtime = info.type === "symlink" ? Date.now() : Date.parse(info.modTime);
      const stat = { type: typeOf(info), size: info.size, mtime, ctime: mtime };
      this.lastStats.set(uri.toString(), stat);
      return stat;
    });
  }

  readDirectory(uri: vscode.Uri): Promise<[string, vscode.FileType][]> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      const { entries } = await sandbox.project.request("fs/list", file, { passive: true });
      return entries.map((entry) => [entry.name, typeOf(entry)]);
    });
  }

  readFile(uri: vscode.Uri): Promise<Uint8Array> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      this.wanted.add(uri.toString());
      if (sandbox.info.state === "stopped") this.offerToStart(sandbox);
      const { data, hash } = await readWhole(sandbox, file);
      this.hashes.read(uri, hash);
      return data;
    });
  }

  writeFile(uri: vscode.Uri, content: Uint8Array, options: { create: boolean; overwrite: boolean }): Promise<void> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      if (!options.create) await sandbox.project.request("fs/stat", file);
      const data = Buffer.from(content).toString("base64");
      const guard = options.overwrite ? this.hashes.guard(uri) : { ifAbsent: true };
      const written = await sandbox.project.request("fs/write", { ...file, data, ...guard }).catch((error: unknown) => {
        if (!isKind(error, "conflict")) throw error;
        if (!options.overwrite) throw vscode.FileSystemError.FileExists();
        return this.overwriteIfAgreed(uri, sandbox, { ...file, data });
      });
      this.hashes.wrote(uri, written.hash);
      // The editor looks at the file next, and a write may just have started the sandbox.
      await sandbox.project.sandbox(sandbox.id);
    });
  }

  createDirectory(uri: vscode.Uri): Promise<void> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      await sandbox.project.request("fs/mkdir", file);
    });
  }

  delete(uri: vscode.Uri, { recursive }: { recursive: boolean }): Promise<void> {
    return onFile(this.ctx, uri, async (sandbox, file) => {
      await sandbox.project.request("fs/remove", { ...file, recursive });
      this.hashes.wrote(uri, undefined);
    });
  }

  rename(from: vscode.Uri, to: vscode.Uri, { overwrite }: { overwrite: boolean }): Promise<void> {
    return onFile(this.ctx, from, async (sandbox, file) => {
      if (from.authority !== to.authority) throw vscode.FileSystemError.NoPermissions("A file cannot be moved to another sandbox. Copy it instead.");
      await sandbox.project.request("fs/rename", { ...file, to: literal(pathOf(to)), overwrite });
      for (const uri of [from, to]) this.hashes.wrote(uri, undefined);
    });
  }

  private async overwriteIfAgreed(uri: vscode.Uri, sandbox: Sandbox, write: PathParams & { data: string }): Promise<FileInfo> {
    const question = `${write.path} has changed in ${sandbox.name} since you began to edit it.`;
    const answer = await confirm("warning", question, ["Saving would replace those changes with yours."], "Compare", "Overwrite").catch(() => undefined);
    if (answer === "Overwrite") return sandbox.project.request("fs/write", write);
    if (answer === "Compare") void vscode.commands.executeCommand("vscode.diff", versionUri(uri, "current"), uri, `In ${sandbox.name} ↔ Yours`);
    throw new Error("it has changed in the sandbox. Your edits are still in the editor");
  }

  /** The editor shows only "unexpected error" in such a tab. */
  private offerToStart(sandbox: Sandbox): void {
    if (this.offeredToStart.has(sandbox.id)) return;
    this.offeredToStart.add(sandbox.id);
    notify(this.ctx, "info", `${sandbox.name} is stopped, so its files cannot be shown.`, {
      Start: () => ensureRunning(sandbox).then(() => retryTabs(sandbox)),
    });
  }

  private tell({ sandbox, changes, resync }: Edits): void {
    const events = changes.map((change) => ({ type: changeTypes[change.kind], uri: fileUri(sandbox, change.path) }));
    if (resync) {
      this.offeredToStart.delete(sandbox.id);
      for (const uri of [fileUri(sandbox, ""), ...[...this.wanted].map((key) => vscode.Uri.parse(key))]) {
        if (uri.authority === sandbox.id) events.push({ type: FileChangeType.Changed, uri });
      }
    }
    if (events.length > 0) this.changes.fire(events);
  }
}
