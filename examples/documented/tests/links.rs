//! Each link of the docs leads to a file and a heading that exist, and the README lists each page.

use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "../..";

fn pages(pattern: &str) -> Vec<PathBuf> {
    let found = glob::glob(&format!("{ROOT}/{pattern}")).unwrap();
    let pages = Vec::from_iter(found.map(|path| path.unwrap().canonicalize().unwrap()));
    assert!(!pages.is_empty(), "nothing matches {pattern}");
    pages
}

/// A page without its blocks of code.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The file and the anchor of each link within the repository.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let mut links = Vec::new();
    for rest in prose(page).split("](").skip(1).filter(|rest| !rest.starts_with("http")) {
        let target = rest.split(')').next().unwrap();
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        let file = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
        let Ok(file) = file.canonicalize() else { panic!("{page:?} links to a missing {target}") };
        links.push((file, anchor.to_owned()));
    }
    links
}

/// As GitHub makes them of the headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let mut words = heading.trim_start_matches(['#', ' ']).trim_end().to_lowercase();
        words.retain(|c| c.is_alphanumeric() || " -_".contains(c));
        words.replace(' ', "-")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let mut broken = Vec::new();
    for page in ["*.md", "docs/**/*.md", "examples/data/*.md"].into_iter().flat_map(pages) {
        for (file, anchor) in links(&page) {
            if !anchor.is_empty() && !anchors(&file).contains(&anchor) {
                broken.push(format!("{}: {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let listed = links(&pages("README.md")[0]);
    for page in pages("docs/**/*.md") {
        assert!(listed.iter().any(|(file, _)| *file == page), "{page:?}");
    }
}
