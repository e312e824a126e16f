//! The tools' manual pages and shell completions, in `share/`, are made from their command lines and
//! must not fall behind them.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

/// The sections that a command line does not declare.
fn ending(name: &str) -> String {
    let (status, page) = match name {
        "ucx_info" => (
            "1 if the library fails or the doctor finds a problem, and 2 for a refused flag",
            "info",
        ),
        _ => {
            ("1 if a test is refused or either side fails, and 2 for a malformed flag", "perftest")
        }
    };
    let others: Vec<_> = (["rucx-run", "ucx_info", "ucx_perftest"].into_iter())
        .filter(|other| *other != name)
        .map(|other| format!(".BR {} (1)", other.replace('-', "\\-")))
        .collect();
    format!(
        ".SH ENVIRONMENT\nSettings come from \\fBUCX_\\fR variables and from \\fIucx.conf\\fR.\n\
         \\fBucx_info \\-f\\fR describes each one.\n\
         .SH \"EXIT STATUS\"\n0 on success, {status}.\n\
         .SH \"SEE ALSO\"\n{}\n.PP\nThe manual is in \\fIshare/doc/rucx\\fR, and \\fIdocs/{page}.md\\fR \
         there has examples.\n",
        others.join(",\n"),
    )
}

/// Each file's path below `share/`, with its contents.
fn files(command: Command) -> Vec<(String, Vec<u8>)> {
    let (name, mut page): (&str, _) = (command.get_name().to_owned().leak(), Vec::new());
    let man = Man::new(command.clone());
    page.extend(format!(".TH {name} 1 \"\" rucx \"rucx manual\"\n").bytes());
    man.render_name_section(&mut page).unwrap();
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    page.extend(format!(".SH SYNOPSIS\n{usage}\n").bytes());
    man.render_description_section(&mut page).unwrap();
    man.render_options_section(&mut page).unwrap();
    if let Some(text) = command.get_after_help() {
        let text = text.to_string();
        let list =
            text.strip_prefix("Tests:\n").expect("what follows the flags is the list of tests");
        page.extend(format!(".SH TESTS\n.nf\n{list}\n.fi\n").bytes());
    }
    page.extend(ending(name).bytes());

    // Completions would offer the hidden flags too, which are internal or only there to be refused.
    let shown = command.get_arguments().filter(|flag| !flag.is_hide_set());
    let bare = |flag: &clap::Arg| flag.clone().group(clap::builder::Resettable::Reset);
    let command =
        Command::new(name).version("any").disable_version_flag(true).args(shown.map(bare));
    let completion = |shell: Shell| {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), name, &mut text);
        text
    };
    vec![
        (format!("bash-completion/completions/{name}"), completion(Shell::Bash)),
        (format!("fish/vendor_completions.d/{name}.fish"), completion(Shell::Fish)),
        (format!("zsh/site-functions/_{name}"), completion(Shell::Zsh)),
        (format!("man/man1/{name}.1"), page),
    ]
}

#[test]
fn the_pages_and_completions_follow_the_command_lines() {
    let share = Path::new(env!("CARGO_MANIFEST_DIR")).join("../share");
    for (name, text) in [rucx_info::command(), rucx_perftest::command()].into_iter().flat_map(files)
    {
        let path = share.join(&name);
        if std::env::var_os("RUCX_REGENERATE").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read(&path).is_ok_and(|found| found == text),
            "share/{name} is stale; run RUCX_REGENERATE=1 cargo test --workspace --test share"
        );
    }
}
