// The one object that commands and views are handed: the window's projects, and what they share.
import { homedir } from "node:os";
import * as vscode from "vscode";
import { findBinary } from "./binary";
import { showError } from "./errors";
import { Events } from "./events";
import { Project, type Surroundings } from "./project";
import type { Sandbox } from "./sandbox";
import { visible } from "./text";

/** The setting's scope keeps a workspace's value out already. This does not depend on that. */
function binarySetting(): string {
  return vscode.workspace.getConfiguration("berth").inspect<string>("path")?.globalValue ?? "";
}

export class Context implements Surroundings {
  readonly events = new Events();
  readonly output = vscode.window.createOutputChannel("berth");
  readonly version: string;
  private all: Project[] = [];
  private settled = Promise.resolve();
  private setting = binarySetting();

  constructor(readonly extension: vscode.ExtensionContext) {
    this.version = (extension.extension.packageJSON as { version: string }).version;
    this.own(
      this.output,
      vscode.workspace.onDidChangeWorkspaceFolders(() => this.followFolders()),
      vscode.workspace.onDidGrantWorkspaceTrust(() => this.followFolders()),
      vscode.workspace.onDidChangeConfiguration((change) => {
        if (!change.affectsConfiguration("berth.path") || this.setting === binarySetting()) return;
        this.setting = binarySetting();
        this.connectInTurn(this.all);
      }),
      // What the user did elsewhere, to the config or to their own branch, sends no notification.
      vscode.window.onDidChangeWindowState(({ focused }) => {
        if (focused) for (const project of this.projects) project.refresh();
      }),
      new vscode.Disposable(() => this.all.forEach((project) => project.dispose())),
    );
  }

  get projects(): Project[] {
    return this.all.filter((project) => project.state !== "duplicate");
  }

  get sandboxes(): Sandbox[] {
    return this.projects.flatMap((project) => [...project.sandboxes.values()]);
  }

  /** Settles when every folder has had its try at connecting. */
  async ready(): Promise<void> {
    await this.settled;
    await Promise.all(this.all.map((project) => project.attempt));
  }

  binary(): string {
    const binary = findBinary({
      setting: this.setting,
      bundled: this.extension.asAbsolutePath("bin/berth"),
      searchPath: process.env.PATH ?? "",
      home: homedir(),
      workspace: this.all.map((project) => project.folder.uri.fsPath),
    });
    this.log(`using ${binary}`);
    return binary;
  }

  log(line: string): void {
    this.output.appendLine(`${new Date().toISOString()} ${visible(line)}`);
  }

  own(...disposables: { dispose(): unknown }[]): void {
    this.extension.subscriptions.push(...disposables);
  }

  /** Registers `berth.NAME`. Its argument is a row of the view, a URI, or nothing. */
  command(name: string, run: (target: unknown) => unknown): void {
    this.own(vscode.commands.registerCommand(`berth.${name}`, (target: unknown) => this.attempt(() => run(target))));
  }

  /** Runs what the user asked for, and shows its failure. It never rejects. */
  async attempt(action: () => unknown): Promise<void> {
    try {
      await action();
    } catch (error) {
      showError(this, error);
    }
  }

  /** Nothing is spawned in an untrusted workspace, or for a folder that is not on this machine's disk. */
  followFolders(): void {
    const folders = vscode.workspace.isTrusted ? (vscode.workspace.workspaceFolders ?? []).filter((folder) => folder.uri.scheme === "file") : [];
    const old = this.all;
    this.all = folders.map(
      (folder) => old.find((project) => project.state !== "duplicate" && project.folder.uri.fsPath === folder.uri.fsPath) ?? new Project(folder, this),
    );
    for (const project of old) if (!this.all.includes(project)) project.dispose();
    this.connectInTurn(this.all.filter((project) => !old.includes(project)));
    this.events.changed.fire();
  }

  /** Of two folders of one project, it is thus the first that stands for it. */
  private connectInTurn(projects: readonly Project[]): void {
    for (const project of projects) this.settled = this.settled.then(() => (this.all.includes(project) ? project.connect() : undefined));
  }
}
