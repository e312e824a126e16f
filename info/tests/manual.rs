//! The table in docs/settings.md is made from the declarations, and must not fall behind them.

use std::fmt::Write;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const MARK: &str =
    "<!-- The rest is generated: RUCX_REGENERATE=1 cargo test -p rucx-info --test manual -->\n";

/// Text for a cell of a Markdown table.
fn cell(text: &str) -> String {
    let special = ['\\', '|', '*', '<', '['];
    let text = special.iter().fold(text.to_owned(), |text, &c| text.replace(c, &format!("\\{c}")));
    text.replace('\n', " ")
}

fn tables() -> String {
    let config = ucp::Config::default();
    let (entries, mut page) = (config.entries().collect::<Vec<_>>(), String::new());
    for group in entries.chunk_by(|a, b| a.group() == b.group()) {
        writeln!(page, "\n## {}\n", group[0].group()).unwrap();
        page += "| Setting | Default | Meaning | Values |\n|---|---|---|---|\n";
        for entry in group {
            let default = match entry.default_value() {
                "" => "empty".into(),
                value => format!("`{value}`"),
            };
            let (name, help, syntax) = (entry.name(), cell(&entry.help()), cell(&entry.syntax()));
            writeln!(page, "| `{name}` | {default} | {help} | {syntax} |").unwrap();
        }
    }
    page
}

#[test]
fn the_manual_lists_every_setting_as_it_is_declared() {
    let read = || std::fs::read_to_string(PAGE).unwrap();
    let page = read();
    let (prose, _) = page.split_once(MARK).expect("the page has lost the mark before its tables");
    let expected = [prose, MARK, &tables()].concat();
    if std::env::var_os("RUCX_REGENERATE").is_some() {
        std::fs::write(PAGE, &expected).unwrap();
    }
    assert!(
        read() == expected,
        "docs/settings.md is stale; run RUCX_REGENERATE=1 cargo test -p rucx-info --test manual"
    );
}
