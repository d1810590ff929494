"""Stop words: those that requests of every kind have, in some widely used languages.

A large fleet shows which words say little. A small one cannot, so the commonest are listed. Short
words count for less in any case, which serves the languages that are not here.
"""

_BY_LANGUAGE = {
    "en": """a an the this that these those some any it its i im me my we our you your to of in on
        at for from with by as into about and or but if so is are am was were be been do does did
        have has had can could will would should please want need like what whats there how when
        where why who which whom whose hows whens wheres whos he him his she her they them their us
        mine yours myself id ive youre youd youve thats theres dont doesnt didnt cant isnt wont not
        no being doing having may might must shall get got let lets tell know give show help make go
        going take see say find look able much many more most very too just also really now then
        than here all each every other another something anything one up out off over down again
        still ok okay hi hey hello thanks""",
    "de": """der die das den dem des ein eine einen einem einer ich mir mich mein meine meinen wir
        sie und oder für mit von zum zur auf aus nach ist sind wird habe hat kann kannst können soll
        muss will möchte brauche bitte wie was wann nicht""",
    "es": """los las una del que qué por para con mis este esta está hay tengo puedo puedes puede
        quiero necesito quisiera favor dime cómo cuál cuándo dónde""",
    "fr": """les des une mon mes moi nous vous pour avec dans sur est cest sont jai peux pouvez veux
        voudrais besoin sil plaît quel quelle comment quand pas""",
    "pt": """uma dos meu minha você com não tenho posso pode quero preciso gostaria como qual quando
        onde""",
    "ru": """мне меня мой моя мою мои это для или есть можно можешь хочу нужно нужен нужна
        пожалуйста как какой какая что где когда""",
    "zh": "的 了 是 在 我 你 请 帮 把 给 吗 呢 吧 这 那 个 一 下 和 有 要 想",
}

STOP_WORDS = frozenset(" ".join(_BY_LANGUAGE.values()).split())
