//! A workbook with any bytes as one of its parts is read or refused.

#![no_main]

use rushlight_fuzz::{allow, numbered, preview, settings, start_from, zip};

const PARTS: [(&str, &str); 7] = [
    (
        "xl/worksheets/a.xml",
        r#"<worksheet><dimension ref="A1:C4"/><sheetData>
<row r="1"><c r="A1" t="s"><v>0</v></c><c r="B1" t="s"><v>1</v></c></row>
<row r="2"><c r="A2" t="inlineStr"><is><t>a &amp; b</t></is></c><c r="B2" t="b"><v>1</v></c></row>
<row><c t="str"><f>A1</f><v>c</v></c><c s="1"><v>45000.5</v></c><c t="e"><v>#N/A</v></c></row>
<row r="4"><c r="A4" t="s"><v>2</v></c><c r="B4" t="d"><v>2020-01-31</v></c></row>
</sheetData></worksheet>"#,
    ),
    (
        "xl/sharedStrings.xml",
        r#"<sst count="3" uniqueCount="3"><si><t>text</t></si><si><t>label</t></si>
<si><r><t xml:space="preserve">d_x000D_ </t></r><rPh><t>e</t></rPh><r><t><![CDATA[f]]>&#233;</t></r></si></sst>"#,
    ),
    (
        "xl/styles.xml",
        r#"<styleSheet><numFmts count="1"><numFmt numFmtId="164" formatCode="[h]:mm\ &quot;a&quot;"/></numFmts>
<cellXfs count="2"><xf numFmtId="164"/><xf numFmtId="14"/></cellXfs></styleSheet>"#,
    ),
    (
        "xl/workbook.xml",
        r#"<workbook xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships">
<workbookPr date1904="1"/><sheets><sheet name="One" r:id="a"/><sheet name="Two" state="visible" r:id="b"/></sheets>
<definedNames><definedName name="n">One!A1</definedName></definedNames></workbook>"#,
    ),
    (
        "xl/worksheets/b.xml",
        r#"<worksheet><sheetData><row><c t="s"><v>1</v></c><c t="s"><v>0</v></c></row>
<row r="40"><c><v>1</v></c><c t="s"><v>2</v></c><c r="AB40"><v>1</v></c></row></sheetData></worksheet>"#,
    ),
    (
        "xl/_rels/workbook.xml.rels",
        r#"<Relationships>
<Relationship Id="a" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet" Target="worksheets/a.xml"/>
<Relationship Id="b" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/worksheet" Target="/xl/worksheets/b.xml"/>
</Relationships>"#,
    ),
    (
        "_rels/.rels",
        r#"<Relationships>
<Relationship Id="a" Type="http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument" Target="xl/workbook.xml"/>
</Relationships>"#,
    ),
];

start_from!(numbered(PARTS.map(|(_, xml)| xml)));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [part, bytes @ ..] = input else { return };
    let mut parts = PARTS.map(|(name, xml)| (name, xml.as_bytes()));
    parts[usize::from(*part) % PARTS.len()].1 = bytes;
    allow(preview("bert", &settings("a.xlsx", &zip(&parts, zip::CompressionMethod::Stored))));
});
