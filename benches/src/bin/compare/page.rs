//! A page of the manual, in which the results replace what lies between two marks.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const MARKS: [&str; 2] = ["<!-- results -->\n", "<!-- end of results -->\n"];

pub struct Page(PathBuf);

impl Page {
    /// Checks the marks now, so that no session is lost for the lack of them.
    pub fn open(path: PathBuf) -> Result<Self> {
        let this = Self(path);
        this.with("").map(|_| this)
    }

    pub fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// `charts` are the names of files in its folder.
    pub fn write(&self, summary: &str, charts: &[String], details: &str) -> Result<()> {
        let link = |name: &String| format!("![Latency and bandwidth against size]({name})\n\n");
        let charts: String = charts.iter().map(link).collect();
        let results = format!(
            "\n{summary}{charts}<details><summary>Every cell</summary>\n\n{details}\n</details>\n\n"
        );
        fs::write(&self.0, self.with(&results)?)
            .with_context(|| format!("cannot write {}", self.0.display()))
    }

    fn with(&self, results: &str) -> Result<String> {
        let (shown, [start, end]) = (self.0.display(), MARKS);
        let text = fs::read_to_string(&self.0).with_context(|| format!("cannot read {shown}"))?;
        let parts = text
            .split_once(start)
            .and_then(|(before, rest)| Some((before, rest.split_once(end)?.1)));
        let (before, after) = parts.with_context(|| {
            format!("{shown} needs a line {} and then one {}", start.trim_end(), end.trim_end())
        })?;
        Ok([before, start, results, end, after].concat())
    }
}
